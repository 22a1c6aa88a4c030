"""Errors that a user can fix."""

import difflib
import errno
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class ZooError(Exception):
    """A user error, whose message gives the cause and the fix in one or two lines.

    The `zoo` command prints it without a traceback.
    """

    summary: str | None = None
    """The cause without the remedy, for one-line reports such as trials.csv."""


is_command_line = ContextVar("is_command_line", default=False)
"""Whether the caller is the `zoo` command. Workers inherit it."""


def name_option(parameter: str, flag: str | None = None) -> str:
    """Name an argument as the caller writes it: `max_episode_steps=` in Python, `--max-episode-steps` in a command.

    Give `flag` where it is not the parameter's name with hyphens.
    """
    return flag or f"--{parameter.replace('_', '-')}" if is_command_line.get() else f"{parameter}="


class UserCodeError(OSError):
    """Wraps an `OSError` from a user's environment or callback, which is its `__cause__`."""


def runs_user_code[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that calls user code, so that the `zoo` command prints the traceback of its `OSError`.

    The command prints any other `OSError`, such as a full disk, in one line. A Python caller gets the original error.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if isinstance(error, UserCodeError) or not is_command_line.get():
                raise
            raise UserCodeError(*error.args) from error

    return call


class DivergedError(ZooError):
    """Training produced a non-finite value."""


@contextmanager
def explain_memory_errors() -> Iterator[None]:
    """Convert a failed allocation during training, by Python, NumPy, mmap or torch, to a `ZooError`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not _is_allocation_failure(error):
            raise
        detail = str(error).rpartition("DefaultCPUAllocator: ")[2].strip().partition("\n")[0][:160].rstrip(".")
        raise ZooError(
            f"Training ran out of memory ({detail or type(error).__name__}). Lower buffer_size, rollout_steps, "
            "batch_size or n_envs, or raise the memory limit."
        ) from error


def _is_allocation_failure(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # torch has an exception type for this on accelerators only, and this module must not import torch.
    is_from_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator: " in str(error)
    return isinstance(error, MemoryError) or is_from_torch


def match_name(name: str, known: Iterable[str], kind: str, hint: str = "") -> str:
    """Return the item of `known` that equals `name`, ignoring case, or raise a `ZooError` that suggests the nearest."""
    names = list(known)
    if name in names:
        return name
    caseless_matches = [candidate for candidate in names if candidate.lower() == name.lower()]
    if len(caseless_matches) == 1:
        return caseless_matches[0]
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = [by_lower_case[key] for key in difflib.get_close_matches(name.lower()[:200], by_lower_case, 1)]
    suggestions = " or ".join(map(repr, caseless_matches or nearest))
    question = f" Did you mean {suggestions}?" if suggestions else ""
    raise ZooError(f"Unknown {kind} {name[:200]!r}.{question} {hint}".strip())


def missing_extra(what: str, extra: str) -> ZooError:
    """Return a `ZooError` that gives the command to install an optional dependency.

    Args:
        what: The feature or environment id that needs the dependency.
        extra: The name of the package extra, such as `atari`.
    """
    return ZooError(f"{what} needs the {extra} extra. In zoo's source directory, run: pip install '.[{extra}]'")
