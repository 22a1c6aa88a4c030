"""Worker processes and their request loop. A worker reports errors immediately and never outlives its parent."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from zoo.utils.errors import ZooError, explain_memory_errors
from zoo.utils.imports import add_cwd_to_import_path
from zoo.utils.signals import STOP_SIGNALS, tolerate_closed_output

EXIT_TIMEOUT_SECONDS = 5

Factory = Callable[[ExitStack], Any]
"""Creates the object that a worker serves, and registers its cleanup on the stack."""


class WorkerError(RuntimeError):
    """An exception in a worker; the message holds its traceback."""


class Failure(NamedTuple):
    """The response to a request that raised. The receiver raises `error`."""

    error: Exception

    @classmethod
    def from_error(cls, error: Exception, worker_name: str) -> Failure:
        """Keep a `ZooError` unchanged, and wrap the traceback of any other exception in a `WorkerError`."""
        details = "".join(traceback.format_exception(error))
        return cls(error if isinstance(error, ZooError) else WorkerError(f"{worker_name} failed:\n{details}"))


class RequestHandler:
    """Dispatches requests to the methods of one object, in a worker process or as a Ray actor."""

    def __init__(self, name: str) -> None:
        self.name, self.resources, self.target = name, ExitStack(), None

    def call(self, method: str, arguments: tuple[Any, ...], factory: Factory | None = None) -> Any:
        """Return the method's result or a `Failure`. The first call gives `factory`, so its errors are reported too."""
        try:
            with explain_memory_errors():
                if factory:
                    self.target = factory(self.resources)
                return getattr(self.target, method)(*arguments)
        except Exception as error:
            return Failure.from_error(error, self.name)

    def close(self) -> None:
        self.resources.close()


class Worker:
    """Runs `target(connection)` in a spawned process. `Worker.serve` makes one that serves method calls.

    Args:
        target: A function, closure or partial. It receives the worker's end of the pipe.
        name: The name of the process, which error messages use.

    Attributes:
        connection: The parent's end of the pipe, for `multiprocessing.connection.wait`.
    """

    def __init__(self, target: Callable[[Connection], None], name: str) -> None:
        payload, context = serialize(target, "The environment"), multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_target, args=(payload, child_connection), name=name)
        with _hide_main_module(), add_cwd_to_import_path():
            self.process.start()
        child_connection.close()

    @classmethod
    def serve(cls, factory: Callable[[ExitStack], Any], name: str) -> Worker:
        """Start a worker that serves the methods of one object, through `request` and `call`.

        Args:
            factory: Creates the object in the worker, at the first request. Its argument is an `ExitStack` that is
                closed when the worker exits.
            name: The name of the process, which error messages use.
        """
        return cls(partial(serve_requests, factory), name)

    def request(self, method: str, *arguments: Any) -> None:
        """Start `method(*arguments)` on the served object without waiting. `receive` returns its result."""
        self.send((method, arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call `method(*arguments)` on the served object, and return its result."""
        self.request(method, *arguments)
        return self.receive()

    def send(self, message: Any) -> None:
        """Send a picklable `message`. If the worker has exited, the next `receive` reports why."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def receive(self) -> Any:
        """Wait for the next message. Raise the worker's exception, or a `ZooError` if the worker has died."""
        try:
            message = self.connection.recv()
        except EOFError, ConnectionError:
            self.process.join(EXIT_TIMEOUT_SECONDS)
            raise ZooError(f"{self.process.name} died with the exit code {self.process.exitcode}.") from None
        if isinstance(message, Failure):
            raise message.error
        return message

    def close(self) -> None:
        """Close the pipe, which tells the worker to exit, and kill the worker if it hasn't after 5 seconds."""
        self.connection.close()
        self.process.join(EXIT_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.join()


def serve_requests(factory: Factory | None, connection: Connection) -> None:
    """The request loop: respond to each `(method, arguments)` until the parent closes the pipe."""
    with closing(RequestHandler(multiprocessing.current_process().name)) as handler:
        while True:
            method, arguments = connection.recv()
            connection.send(handler.call(method, arguments, factory))
            factory = None


def serialize(value: Any, description: str) -> bytes:
    """Pickle `value` for a worker. `description` is the subject of the error message."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise ZooError(f"{description} can't be sent to a worker process: {error}") from error


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Spawn would rerun the user's script in each worker. cloudpickle sends what is needed of it."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _run_target(payload: bytes, connection: Connection) -> None:
    # Terminals and schedulers signal the whole process group, and the parent needs its workers to save a checkpoint.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with tolerate_closed_output(), explain_memory_errors():
            cloudpickle.loads(payload)(connection)
    except Exception as error:
        with suppress(OSError):  # The parent has closed the pipe, which is how every worker exits.
            connection.send(Failure.from_error(error, multiprocessing.current_process().name))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
