"""Wrappers as text: `module:Name`, or `module:Name(key=literal, ...)`."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zoo.envs.config import Env, Wrapper
from zoo.storage.agent_config import MAX_WRAPPER_LENGTH
from zoo.storage.environment.literals import format_call, is_literal, parse_call
from zoo.storage.environment.redaction import is_secret
from zoo.utils.errors import ZooError
from zoo.utils.imports import get_import_path, import_callable


@dataclass(frozen=True)
class WrapperCall:
    """Like a `functools.partial`, but a worker process imports it by `path`, from the current directory too."""

    path: str
    keywords: dict[str, Any]

    @property
    def func(self) -> Callable[..., Any]:
        return import_callable(self.path)

    def __call__(self, env: Env) -> Env:
        wrapped: Env = self.func(env, **self.keywords)
        return wrapped


def parse_wrapper(wrapper: Wrapper) -> Wrapper:
    if not isinstance(wrapper, str):
        return wrapper
    try:
        path, keywords = parse_call(wrapper)
    except ValueError:
        raise ZooError(f"Write the wrapper {wrapper!r} as 'MODULE:NAME(key=literal, ...)'.") from None
    if placeholders := [name for name, value in keywords.items() if value is ...]:
        raise ZooError(f"`...` stands for a value that was withheld. Give {placeholders[0]} of {path} its real value.")
    if not keywords:
        return path
    call = WrapperCall(path, keywords)
    try:
        inspect.signature(call.func).bind(None, **keywords)
    except TypeError as error:
        raise ZooError(f"The wrapper {path} can't be called with these arguments: {error}.") from None
    return call


def describe_wrapper(wrapper: Wrapper) -> tuple[str, bool]:
    """Return the wrapper's text for a record, and whether that text rebuilds it once its secrets are supplied."""
    if isinstance(wrapper, str):
        return wrapper, True
    function, arguments, keywords = split_partial(wrapper)
    path = wrapper.path if isinstance(wrapper, WrapperCall) else get_import_path(function)
    recordable = {name: value for name, value in keywords.items() if is_literal(value) and not is_secret(name, value)}
    recorded = {name: recordable.get(name, ...) for name in keywords if name.isidentifier()}
    if len(format_call(path, recorded)) > MAX_WRAPPER_LENGTH:
        return format_call(path, dict.fromkeys(recorded, ...)), False
    is_named = isinstance(wrapper, WrapperCall) or is_importable(function)
    has_literals = not arguments and recorded.keys() == keywords.keys() and all(map(is_literal, keywords.values()))
    return format_call(path, recorded), is_named and has_literals


def split_partial(target: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the underlying function, and the positional and keyword arguments that are bound to it."""
    if isinstance(target, WrapperCall):
        return target.func, (), target.keywords
    if isinstance(target, functools.partial):
        function, arguments, keywords = split_partial(target.func)
        return function, (*arguments, *target.args), keywords | target.keywords
    return target, (), {}


def is_importable(target: object) -> bool:
    """Whether `module:name` resolves to this same object in another process."""
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    return module not in ("__main__", "__mp_main__") and getattr(sys.modules.get(module), name, None) is target


def split_wrapper(text: str) -> tuple[str, dict[str, Any]]:
    """Return a recorded wrapper's name, without its module, and its keywords."""
    path, keywords = parse_call(text)
    return path.rpartition(":")[2], keywords
