"""One progress display for many runs, on stderr: live bars on a terminal, and plain lines anywhere else."""

import sys
import time
from contextlib import nullcontext

from zoo.experiments.executors.jobs import Ended, Event, Job, Progressed, Started
from zoo.training.progress import LineRateLimiter, ThroughputMeter, make_progress_bars

REFRESH_INTERVAL_SECONDS = 0.1


class ProgressReporter(nullcontext[None]):
    """The base class, which displays nothing. Events are shown only while it is entered as a context manager."""

    def show(self, job: Job, event: Event) -> None:
        pass

    def print_line(self, line: str) -> None:
        pass


class _LineReporter(ProgressReporter):
    def __enter__(self) -> None:
        self._meters: dict[Job, ThroughputMeter] = {}
        self._statuses: dict[Job, tuple[Progressed, str]] = {}
        self._rate_limiter = LineRateLimiter()

    def show(self, job: Job, event: Event) -> None:
        if isinstance(event, Started):
            self._meters[job] = ThroughputMeter(event.run)
        elif isinstance(event, Progressed):
            self._statuses[job] = event, self._meters[job].format_status(event.run)
            self._refresh()
        elif isinstance(event, Ended):
            self._meters.pop(job, None)
            self._statuses.pop(job, None)

    def print_line(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def _refresh(self) -> None:
        if self._rate_limiter.is_due():
            for job, (_, status) in self._statuses.items():
                self.print_line(f"{job.label}  {status}")


class _BarReporter(_LineReporter):
    def __enter__(self) -> None:
        super().__enter__()
        self._bars, self._last_refresh_time = make_progress_bars(transient=True), 0.0
        self._bars.start()

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def _refresh(self) -> None:
        if time.monotonic() - self._last_refresh_time < REFRESH_INTERVAL_SECONDS:
            return
        while len(self._bars.task_ids) < len(self._statuses):
            self._bars.add_task("", visible=False)
        for task in self._bars.task_ids[len(self._statuses) :]:
            self._bars.remove_task(task)
        for task, (job, ((run,), status)) in zip(self._bars.task_ids, self._statuses.items(), strict=True):
            description = f"{job.label}  {status}"
            self._bars.update(task, description=description, total=run.settings.steps, completed=run.step, visible=True)
        self._bars.refresh()
        self._last_refresh_time = time.monotonic()


def make_progress_reporter(progress: bool) -> ProgressReporter:
    return (_BarReporter() if sys.stderr.isatty() else _LineReporter()) if progress else ProgressReporter()
