"""Snapshots of the Python state that a function can reach, to detect its side effects."""

import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from zoo.compiler.tracing import get_storage_address

LIBRARIES = {"gymnasium", "numpy", "pydantic", "torch", "zoo", *sys.stdlib_module_names}
PRIMITIVE_TYPES = bool | int | float | complex | str | bytes | None


class PythonStateSnapshot:
    """Records what `roots` reach through attributes, containers, closures and the globals that user code names."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.read_only_tensors: list[Tensor] = []
        """The `read_only_tensors` of the objects reached: large storage that a trace reads and that is never copied."""
        self._fingerprints: dict[str, Any] = {
            "the random module's state": random.getstate(),
            "NumPy's random state": pickle.dumps(np.random.get_state()),
        }
        self._visited: dict[int, Any] = {}  # Holding each object keeps its id from being reused.
        pending = deque(roots.items())
        while pending:
            name, value = pending.popleft()
            pending.extend((f"{name}.{key}", child) for key, child in self._record_value(name, value))

    def list_mutable_tensors(self) -> list[Tensor]:
        addresses = {get_storage_address(tensor) for tensor in self.read_only_tensors}
        return [tensor for tensor in self.tensors if get_storage_address(tensor) not in addresses]

    def find_first_change(self, later: PythonStateSnapshot) -> str | None:
        """Return the path of the first value that differs in `later`, or None."""
        for name in self._fingerprints | later._fingerprints:
            if self._fingerprints.get(name) != later._fingerprints.get(name):
                return name.replace("._modules", "").replace("._buffers", "").replace("._parameters", "")
        return None

    def _record_value(self, name: str, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, PRIMITIVE_TYPES):
            self._fingerprints[name] = repr(value)
            return
        self._fingerprints[name] = id(value)
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            yield "address", value.data_ptr()
            yield "grad", value.grad if value.is_leaf else None
        else:
            if hasattr(type(value), "read_only_tensors"):
                self.read_only_tensors.extend(value.read_only_tensors)
            yield from _iter_children(value)


def _iter_children(value: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(type(value), "watched_state"):  # A class may limit what is compared.
        yield from enumerate(value.watched_state)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield "function", value.__func__
    elif isinstance(value, property):
        yield "function", value.fget
    elif isinstance(value, partial):
        yield from enumerate([value.func, value.args, value.keywords])
    elif isinstance(value, GeneratorType):
        yield from inspect.getgeneratorlocals(value).items()
        yield "position", value.gi_frame and value.gi_frame.f_lasti
    elif isinstance(value, FunctionType):
        yield from _iter_function_children(value)
    elif isinstance(value, type | ModuleType):
        if not _is_library(getattr(value, "__module__", value.__name__)):
            yield from ((key, child) for key, child in vars(value).items() if not key.startswith("__"))
            yield from enumerate(getattr(value, "__bases__", ()))
    elif hasattr(value, "__dict__") and (
        isinstance(value, nn.Module | SimpleNamespace) or not _is_library(type(value).__module__, excluded="zoo")
    ):
        yield from vars(value).items()
        yield "class", type(value)
    else:
        yield "contents", _serialize_value(value)


def _iter_function_children(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    yield from vars(function).items()  # Holds what a decorator wraps.
    if not _is_library(function.__module__):
        yield from inspect.getclosurevars(function).nonlocals.items()
        yield "defaults", function.__defaults__
        yield from ((name, function.__globals__.get(name)) for name in _iter_names(function.__code__))


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _is_library(module: str | None, excluded: str = "") -> bool:
    return (module or "builtins").partition(".")[0] in LIBRARIES - {excluded}


def _serialize_value(value: Any) -> bytes | str:
    """Serialise an array, RNG, iterator or other opaque value. The bytes are only compared, never loaded."""
    try:
        return pickle.dumps(value)
    except Exception:
        return repr(value)
