"""Digests that distinguish environments by what their records can't store: code, objects and withheld values."""

import dis
import functools
import hashlib
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from zoo.envs.batched_env import describe_instance
from zoo.envs.config import EnvConfig
from zoo.storage.agent_config import Fingerprint
from zoo.storage.environment.redaction import is_secret, is_storable
from zoo.storage.environment.wrappers import is_importable, split_partial
from zoo.utils.imports import import_callable

BUILTIN_PACKAGES = ("gymnasium.", "ale_py.")
SCALARS = (type(None), bool, int, float, complex, str, bytes)


def is_builtin(entry_point: object) -> bool:
    return isinstance(entry_point, str) and entry_point.startswith(BUILTIN_PACKAGES)


def is_builtin_spec(spec: EnvSpec | None) -> bool:
    """Whether Gymnasium or ALE defines the environment, so that the meaning of its arguments is known."""
    return spec is not None and (is_builtin(spec.entry_point) or spec.namespace == "ALE")


def compute_fingerprint(env_config: EnvConfig, includes_all_code: bool = False) -> Fingerprint:
    """Hash the environment. `required` covers only unimportable code, or all code with `includes_all_code`."""
    wrappers = [import_callable(each) if isinstance(each, str) else each for each in env_config.wrappers]
    callables = {f"wrappers[{index}]": each for index, each in enumerate(wrappers)}
    withheld = {name: value for name, value in env_config.kwargs.items() if not is_storable(name, value)}
    secret = {name: value for name, value in withheld.items() if is_secret(name, value)}
    advisory = {name: value for name, value in withheld.items() if name not in secret}
    required: dict[str, Any] = {}
    if not isinstance(env_config.source, str):
        callables["env"] = env_config.load_creator()
        if isinstance(env_config.source, VectorEnv):
            required["instance"] = describe_instance(env_config.source)
    elif (spec := env_config.spec) and (env_config.imports or not is_builtin_spec(spec)):
        # Two modules can register different tasks under one id.
        required["registration"] = _select_storable(spec.kwargs)
        advisory["registration"] = spec.entry_point or spec.vector_entry_point, spec.kwargs, spec.max_episode_steps
    for key, each in callables.items():
        advisory[key] = function, arguments, keywords = split_partial(each)
        name = getattr(function, "__name__", type(function).__name__)
        required[key] = name, _select_storable(dict(enumerate(arguments))), _select_storable(keywords)
        if isinstance(function, FunctionType) and (includes_all_code or not is_importable(function)):
            captured = {name: value for name, value in _get_captured(function).items() if _is_immutable(value)}
            # Bytecode differs between Python versions, so each has its own key.
            required[f"{key} {sys.implementation.cache_tag}"] = function.__code__, _select_storable(captured)
    return Fingerprint(
        required=_digest_values(required), advisory=_digest_values(advisory), secret=_digest_values(secret)
    )


def _digest_values(values: Mapping[str, Any]) -> dict[str, str]:
    digests = {}
    for key, value in values.items():
        try:
            digests[key] = _stretch_digest(_Hasher().digest(value))
        except RecursionError:
            digests[key] = secrets.token_hex(8)  # A random digest matches no other.
    return digests


@functools.cache
def _stretch_digest(digest: bytes) -> str:
    """Apply a memory-hard hash, since the value may be a password. The salt is fixed so that runs are comparable."""
    return hashlib.scrypt(digest, salt=b"zoo", n=2**12, r=8, p=1, dklen=8).hex()


class _Hasher:
    """Hashes by structure. A pickle would differ with the order of sets and with shared references."""

    def __init__(self) -> None:
        # Each value is kept alive, so that its id is not reused.
        self._visited: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._visited:
            self._visited[id(value)] = value, b"cycle"
            digests = [self.digest(each) for each in _get_components(value)]
            is_unordered = isinstance(value, set | frozenset) or type(value) is dict
            content = b"".join([type(value).__name__.encode(), *(sorted(digests) if is_unordered else digests)])
            self._visited[id(value)] = value, hashlib.sha256(content).digest()
        return self._visited[id(value)][1]


def _get_components(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.items())
        case list() | tuple() | set() | frozenset():
            return list(value)
        case PurePath():
            return [str(value)]
        case np.ndarray() if not value.dtype.hasobject:
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()]
        case ModuleType():
            return [value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType() | type() if is_importable(value):
            return [value.__module__, value.__qualname__]
        case FunctionType():
            return [value.__code__, _get_captured(value)]
        case type():
            members = {name: getattr(member, "__func__", member) for name, member in vars(value).items()}
            hashed = {name: each for name, each in members.items() if name[0] != "_" or isinstance(each, FunctionType)}
            return [value.__name__, value.__bases__, hashed]
    with suppress(Exception):  # An object's own pickling code may raise anything.
        reduced = value.__reduce_ex__(4)
        return [list(each) if isinstance(each, Iterator) else each for each in reduced]
    return [type(value).__qualname__, getattr(value, "__dict__", None)]


def _get_captured(function: FunctionType) -> dict[str, Any]:
    """Return the defaults, closure variables and globals that `function` reads, except counters that it assigns."""
    code, instructions = function.__code__, list(_walk_instructions(function.__code__))
    parameters = reversed(code.co_varnames[: code.co_argcount])
    captured = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    captured |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not bound yet.
            captured[name] = cell.cell_contents
    global_names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    captured |= {name: function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())}
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return {name: value for name, value in captured.items() if name not in assigned}


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)


def _select_storable(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if is_storable(str(name), value)}


def _is_immutable(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, tuple | frozenset | np.generic)
