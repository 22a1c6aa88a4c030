"""Reserving standard output for a command's result, whatever an environment or a plugin prints."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

STDOUT_FILENO, STDERR_FILENO = 1, 2

_result_streams: list[TextIO] = []


def get_result_stream() -> TextIO:
    """The real standard output, also inside `divert_stdout`."""
    return _result_streams[-1] if _result_streams else sys.stdout


@contextmanager
def divert_stdout(restores_descriptor: bool = True) -> Iterator[None]:
    """Send standard output to standard error: Python's stream, and the descriptor that C code and workers use.

    A process that is about to exit passes `restores_descriptor=False`, since finalizers may print too.
    """
    _flush_stdout()
    with ExitStack() as stack:
        original = stack.enter_context(os.fdopen(os.dup(STDOUT_FILENO), "w", encoding="utf-8"))
        _result_streams.append(original if _uses_descriptor(sys.stdout) else sys.stdout)
        stack.callback(_result_streams.pop)
        os.dup2(STDERR_FILENO, STDOUT_FILENO)
        if restores_descriptor:
            stack.callback(os.dup2, original.fileno(), STDOUT_FILENO)
        stack.callback(_flush_stdout)
        with redirect_stdout(sys.stderr):
            yield


def _uses_descriptor(stream: TextIO) -> bool:
    with suppress(io.UnsupportedOperation):
        return stream.fileno() == STDOUT_FILENO
    return False


def _flush_stdout() -> None:
    sys.stdout.flush()
    if os.name == "posix":
        import ctypes

        ctypes.CDLL(None).fflush(None)
