"""Matching an environment's keyword arguments with the signature of its constructor."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

from zoo.utils.errors import ZooError

TRUE_WORDS, FALSE_WORDS = ("yes", "y", "on", "true", "t"), ("no", "n", "off", "false", "f")


def get_parameters(creator: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `creator`, including those of base classes that its `**kwargs` may reach."""
    parameters: dict[str, inspect.Parameter] = {}
    for function in creator.__mro__ if inspect.isclass(creator) else [creator]:
        try:
            declared = inspect.signature(function, annotation_format=Format.STRING).parameters
        except TypeError, ValueError:  # An extension type may have no signature.
            declared = inspect.signature(lambda **kwargs: None).parameters
        parameters = {**declared, **parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            break
    return parameters


def accepts_keyword(creator: Callable[..., Any], name: str) -> bool:
    parameters = get_parameters(creator)
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def convert_booleans(
    texts: Mapping[str, str], creator: Callable[..., Any], registered_kwargs: Mapping[str, Any]
) -> dict[str, bool]:
    """Convert the `texts` whose parameter is a bool, by annotation or else by default. Any text would be truthy."""
    parameters, converted = get_parameters(creator), {}
    for name, text in texts.items():
        parameter = parameters.get(name, inspect.Parameter("absent", inspect.Parameter.KEYWORD_ONLY))
        annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
        types = set(re.findall(r"\w+", annotation)) - {"None", "Optional", "Union", "typing", "Any"}
        has_bool_default = isinstance(registered_kwargs.get(name, parameter.default), bool)
        if types == {"bool"} or (has_bool_default and not types & {"str", "Literal"}):
            if text.lower() in TRUE_WORDS + FALSE_WORDS:
                converted[name] = text.lower() in TRUE_WORDS
            elif types == {"bool"}:
                raise ZooError(f"The environment's argument {name} must be true or false, got {text[:40]!r}.")
    return converted
