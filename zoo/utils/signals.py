"""Deferring Ctrl-C, SIGTERM and SIGHUP until a run can be saved, and tolerating a closed terminal."""

import errno
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, TextIO, cast

HANGUP_SIGNALS = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *HANGUP_SIGNALS)
# A launcher may forward a Ctrl-C that the terminal has already sent to the process group.
DUPLICATE_SIGNAL_SECONDS = 1.0


@dataclass
class StopRequest:
    """The first stop signal that was received, if any, and its `time.monotonic()` timestamp."""

    signal_number: int | None = None
    time: float = 0.0

    def receive(self, number: int, _: object) -> None:
        if number in HANGUP_SIGNALS:
            detach_closed_output()
        if self.signal_number is None:
            self.signal_number, self.time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.time > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt  # A second Ctrl-C interrupts an environment that hangs.


@contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Record stop signals in the yielded request instead of exiting. Only the main thread installs handlers."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    # SIGHUP stays ignored under `nohup`, and stays with a program that handles it itself.
    numbers = [each for each in STOP_SIGNALS if each not in HANGUP_SIGNALS or signal.getsignal(each) == signal.SIG_DFL]
    previous_handlers = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        with tolerate_closed_output():
            yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def block_signals(numbers: Iterable[int]) -> Iterator[None]:
    """Block these signals in this thread. Processes started inside the block keep them blocked."""
    if os.name != "posix":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def tolerate_closed_output() -> Iterator[None]:
    """Discard writes to a closed terminal or pipe, which can fail before SIGHUP arrives."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None:
                stack.enter_context(redirect(cast(TextIO, _TolerantStream(stream))))
        yield


def detach_closed_output() -> None:
    """Point stdout and stderr at the null device if their terminal or pipe is closed, so that later writes succeed."""
    if not hasattr(select, "poll"):
        return
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, events in poller.poll(0):
        if not events & select.POLLNVAL:
            with suppress(OSError), open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), descriptor)


class _TolerantStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with _suppress_closed_output_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _suppress_closed_output_errors():
            self._stream.flush()


@contextmanager
def _suppress_closed_output_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise
        detach_closed_output()
