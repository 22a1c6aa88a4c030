"""Importing what a user names on the command line. Names that are read from files are never imported."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.utils.errors import ZooError


@contextmanager
def add_cwd_to_import_path() -> Iterator[None]:
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        sys.path.remove(directory)


def import_module(name: str) -> ModuleType:
    """Import a module, given as `envs.maze` or as the file `envs/maze.py`."""
    module_name = name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(module_name.split(".")):
        raise ZooError(f"{name!r} is not a module name. Run zoo from the directory that holds the module.")
    importlib.invalidate_caches()
    try:
        with add_cwd_to_import_path():
            return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise ZooError(f"No module {module_name!r} is in the current directory or installed.") from None


def import_callable(path: str) -> Callable[..., Any]:
    module, separator, name = path.partition(":")
    if not separator:
        raise ZooError(f"Write {path!r} as MODULE:NAME, such as gymnasium.wrappers:ClipAction.")
    target = getattr(import_module(module), name, None)
    if not callable(target):
        raise ZooError(f"The module {module!r} has no class or function {name!r}.")
    return target  # type: ignore[no-any-return]


def get_import_path(target: Callable[..., Any]) -> str:
    """Return `module:name` for a class or function, or for the one that a `functools.partial` wraps."""
    target = getattr(target, "func", target)
    return f"{target.__module__}:{getattr(target, '__qualname__', type(target).__qualname__)}"
