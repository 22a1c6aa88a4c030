"""Python values as text that is parsed back with the same types. Parsing evaluates nothing.

The grammar is Python's literals, `inf`, `nan`, and the calls in `_call_constructor`.
"""

import ast
import json
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.config.parsing import parse_literal
from zoo.utils.errors import ZooError

MAX_DEPTH, MAX_ARRAY_SIZE, MAX_INT_BITS = 32, 10_000, 4096
JSON_TAG = "$literal"
INTEGER_DTYPES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
NUMPY_DTYPES = frozenset({"bool", "float16", "float32", "float64", "complex64", "complex128", *INTEGER_DTYPES})
_CONSTANTS = {"inf": math.inf, "nan": math.nan}
_CONSTRUCTORS: dict[str, Any] = {kind.__name__: kind for kind in (float, complex, set, frozenset, Path)}


def format_literal(value: Any, depth: int = 0) -> str:
    """Return Python source for `value`. Raise ValueError for an unsupported type, including subclasses (IntEnum)."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the value is nested more than {MAX_DEPTH} levels deep")
    kind = type(value)
    if value is ...:
        return "..."
    if value is None or kind in (bool, str, bytes) or (kind is int and value.bit_length() <= MAX_INT_BITS):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if kind is complex:
        return f"complex({format_literal(value.real)}, {format_literal(value.imag)})"
    if kind is type(Path()):
        return f"Path({str(value)!r})"
    if kind is dict:
        pairs = (f"{format_literal(key, depth + 1)}: {format_literal(item, depth + 1)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if kind not in (list, tuple, set, frozenset):
        return _format_numpy(value)
    items = [format_literal(item, depth + 1) for item in value]
    if kind is list:
        return f"[{', '.join(items)}]"
    if kind is tuple:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    elements = f"{{{', '.join(sorted(items))}}}" if items else ""
    return elements if kind is set and items else f"{kind.__name__}({elements})"


def is_literal(value: Any) -> bool:
    with suppress(ValueError):
        return bool(format_literal(value))
    return False


def parse_source(text: str) -> Any:
    """Invert `format_literal`. Raise ValueError for any other text."""
    with _convert_syntax_errors():
        return _parse_node(ast.parse(text, mode="eval").body)


def format_call(path: str, keywords: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={format_literal(value)}" for name, value in keywords.items())
    return f"{path}({arguments})" if arguments else path


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `PATH(key=literal, ...)` into the path and the keywords. Raises ValueError for a malformed call."""
    path, parenthesis, arguments = text.partition("(")
    if not parenthesis:
        return text, {}
    with _convert_syntax_errors():
        match ast.parse(f"f({arguments}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords) if all(each.arg for each in keywords):
                return path.strip(), {str(each.arg): _parse_node(each.value) for each in keywords}
    raise ValueError("every argument must be written as key=literal")


def is_plain_json(value: Any) -> bool:
    """Whether a literal round-trips through JSON with the same types."""
    if type(value) is list:
        return all(map(is_plain_json, value))
    if type(value) is dict:
        return all(type(key) is str and key != JSON_TAG and is_plain_json([key, value[key]]) for key in value)
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is str:
        return value.isprintable()
    return value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63)


def encode_json(value: Any) -> Any:
    return value if is_plain_json(value) else {JSON_TAG: format_literal(value)}


def decode_json(data: Any) -> Any:
    is_tagged = isinstance(data, dict) and data.keys() == {JSON_TAG} and isinstance(data[JSON_TAG], str)
    value = parse_source(data[JSON_TAG]) if is_tagged else data
    format_literal(value)  # Rejects a value that could not be serialised again.
    return value


def parse_argument(text: str) -> Any:
    """Parse the VALUE of `--env-kwarg KEY=VALUE` as JSON, a literal or YAML flow style, or else return the text."""
    for parse in (json.loads, parse_source):
        with suppress(ValueError, RecursionError):
            value = parse(text)
            return text if value is ... else value
    return parse_literal(text)


def format_argument(value: Any) -> str:
    """Return the shortest conventional text that `parse_argument` parses back to `value`."""
    if not is_plain_json(value):
        return format_literal(value)
    with suppress(ZooError):  # Bare text such as `{a}/{b}` is rejected as a malformed list or dict.
        if isinstance(value, str) and type(parsed := parse_argument(value.strip())) is str and parsed == value:
            return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@contextmanager
def _convert_syntax_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not a literal ({type(error).__name__})") from None


def _format_numpy(value: Any) -> str:
    np = sys.modules.get("numpy")
    if np and isinstance(value, np.generic | np.ndarray) and value.dtype.isnative and value.dtype.name in NUMPY_DTYPES:
        if type(value) is getattr(np, value.dtype.name):
            return f"np.{value.dtype.name}({format_literal(value.item())})"
        # Nested lists can't give the shape of an empty array with several axes.
        if type(value) is np.ndarray and (0 < value.size <= MAX_ARRAY_SIZE or value.shape == (0,)):
            return f"np.array({format_literal(value.tolist())}, dtype={value.dtype.name!r})"
    raise ValueError(f"a {type(value).__name__} is not a literal")


def _parse_node(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -math.inf
        case ast.List(elts=items):
            return list(map(_parse_node, items))
        case ast.Tuple(elts=items):
            return tuple(map(_parse_node, items))
        case ast.Set(elts=items):
            return set(map(_parse_node, items))
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {_parse_node(key): _parse_node(item) for key, item in zip(keys, values, strict=True) if key}
        case ast.Call(func=function, args=arguments, keywords=keywords):
            named = {each.arg: _parse_node(each.value) for each in keywords}
            return _call_constructor(ast.unparse(function), list(map(_parse_node, arguments)), named)
    return ast.literal_eval(node)


def _call_constructor(name: str, arguments: list[Any], keywords: dict[Any, Any]) -> Any:
    if name in _CONSTRUCTORS and not keywords:
        return _CONSTRUCTORS[name](*arguments)
    module, _, attribute = name.partition(".")
    if module == "np" and len(arguments) == 1:
        import numpy as np

        if attribute in NUMPY_DTYPES and not keywords:
            return getattr(np, attribute)(arguments[0])
        if attribute == "array" and keywords.keys() <= {"dtype"} and keywords.get("dtype", "bool") in NUMPY_DTYPES:
            return np.array(arguments[0], **keywords)
    raise ValueError(f"{name[:50]}() is not a literal")
