"""The job that a worker receives for one run, and the events that it sends back."""

import logging
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zoo.parallel.context import WorkerContext
from zoo.parallel.worker import serialize
from zoo.registry.plugins import user_encoders
from zoo.storage.run_directory import RunDirectory
from zoo.training.run import Callback, Interrupted, Run
from zoo.training.run_config import RunConfig
from zoo.utils.errors import ZooError


@dataclass(frozen=True, eq=False)
class Job:
    """Starts a run in `directory`, or resumes the one there. `auto` settings are resolved on the node that runs it."""

    label: str
    directory: Path
    config: RunConfig
    new_total: int | None = None
    """The total steps for a resumed run, if they are to change."""
    callbacks: Sequence[Callback] = ()
    is_disposable: bool = False
    """Whether its directory is discarded, in which case stopping it saves no checkpoint."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that `config` sets explicitly."""
        return {name: value for source in self.config.sources for name, value in source.values.items()}

    @property
    def needs_new_process(self) -> bool:
        """A user's code may keep state in its modules, which would leak from one seed into the next."""
        env_config = self.config.env_config
        return not self.is_disposable and (not env_config.is_builtin or bool(env_config.imports))

    def serialize(self, is_remote: bool = False) -> tuple[WorkerContext, bytes]:
        """Return the context that a worker must install first, and the pickled job."""
        payload = serialize(self, "The environment or a callback")
        return WorkerContext(self.config.env_config, user_encoders, is_remote), payload


class Started(NamedTuple):
    run: Run
    cores: int


class Progressed(NamedTuple):
    run: Run


class Heartbeat(NamedTuple):
    """Sent during evaluations, so that a request to stop is received while there is no progress to report."""


class LogMessage(NamedTuple):
    level: int
    text: str


class Ended(NamedTuple):
    """A job's last event. With neither `run` nor `failure`, the job was stopped."""

    run: Run | None = None
    failure: str | None = None
    is_user_error: bool = False
    """Whether `failure` is a `ZooError`'s message, as opposed to a traceback."""
    waited_for_compiler: bool = False
    summary: str | None = None
    """The cause of the failure without the remedy, if the error gives it separately."""


Event = Started | Progressed | Heartbeat | LogMessage | Ended
PostEvent = Callable[[Event], bool]
"""Sends an event, and returns whether the run should stop."""


def run_job(job: Job, post: PostEvent) -> Ended:
    from zoo.compiler.cache import get_cache_directory, list_packages

    logger = logging.getLogger("zoo")
    logger.handlers, logger.propagate = [_LogForwarder(post)], False
    logger.setLevel(logging.INFO)
    cached_packages = set(list_packages(get_cache_directory()))
    try:
        run = _start_or_resume(job, [_EventForwarder(post, job.is_disposable), *job.callbacks])
    except Interrupted, _AbandonedError:
        return Ended()
    except ZooError as error:
        return Ended(failure=str(error), is_user_error=True, summary=error.summary)
    except Exception:
        return Ended(failure=traceback.format_exc().rstrip())
    cache_grew = not cached_packages.issuperset(list_packages(get_cache_directory()))
    return Ended(run, waited_for_compiler=cache_grew and run.settings.engine == "compiled")


def _start_or_resume(job: Job, callbacks: Sequence[Callback]) -> Run:
    from zoo import api
    from zoo.training.launch import start_run

    if not RunDirectory(job.directory).exists:
        return start_run(job.config, job.directory, callbacks)
    env = job.config.env_config
    options: dict[str, Any] = {"env": env.source, "imports": env.imports, "env_kwargs": env.kwargs}
    options |= {"wrappers": env.wrappers, "max_episode_steps": env.max_episode_steps}
    return api.resume(job.directory, steps=job.new_total, callbacks=callbacks, progress=False, **options)


class _AbandonedError(Exception):
    """Ends a disposable job without saving a checkpoint."""


class _EventForwarder(Callback):
    def __init__(self, post: PostEvent, is_disposable: bool) -> None:
        self._post, self._is_disposable = post, is_disposable

    def on_start(self, run: Run) -> None:
        # Processes that step environments, or that a runner started, occupy cores as threads do.
        self._send(Started(run, max(run.settings.threads or 1, len(multiprocessing.active_children()))))

    def on_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        self._send(Progressed(run))

    def on_progress(self, run: Run) -> None:
        self._send(Progressed(run))

    def _on_heartbeat(self, run: Run) -> None:
        self._send(Heartbeat())

    def _send(self, event: Event) -> None:
        if self._post(event):
            if self._is_disposable:
                raise _AbandonedError
            signal.raise_signal(signal.SIGTERM)  # The run then saves a checkpoint and ends, as on any SIGTERM.


class _LogForwarder(logging.Handler):
    def __init__(self, post: PostEvent) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(LogMessage(record.levelno, record.getMessage()))
