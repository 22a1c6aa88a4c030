"""Progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING

from zoo.training.run import Callback, Run
from zoo.utils.formatting import format_number

if TYPE_CHECKING:
    from rich.progress import Progress

MIN_LINE_INTERVAL_SECONDS = 5.0
THROUGHPUT_SAMPLE_COUNT = 50
TRUNCATED_MARK = " (truncated)"


def mark_truncated(*runs: Run) -> str:
    """Return the suffix for a number that comes from these runs' scores, if evaluation truncated any episode."""
    return TRUNCATED_MARK if any(run.score and run.score.cut_episodes for run in runs) else ""


class ThroughputMeter:
    def __init__(self, run: Run) -> None:
        self._samples = deque([(run.seconds, run.step)], THROUGHPUT_SAMPLE_COUNT)

    def format_status(self, run: Run) -> str:
        self._samples.append((run.seconds, run.step))
        (start, first), (now, last) = self._samples[0], self._samples[-1]
        speed = (last - first) / max(now - start, 1e-9)
        fields = [f"{run.step:,}/{run.settings.steps:,}", f"{speed:,.0f} steps/s"]
        if run.recent_return is not None:
            fields.append(f"return {format_number(run.recent_return)}")
        if run.score:
            fields.append(f"eval {format_number(run.score.mean_return)}{mark_truncated(run)}")
        if speed:
            fields.append(f"{timedelta(seconds=round((run.settings.steps - run.step) / speed))} left")
        return "  ".join(fields)


class LineRateLimiter:
    """The interval between lines grows with the elapsed time, so that a day's log stays short."""

    def __init__(self) -> None:
        self._started = self._printed = time.monotonic()

    def is_due(self) -> bool:
        now = time.monotonic()
        if now - self._printed <= max(MIN_LINE_INTERVAL_SECONDS, (now - self._started) / 20):
            return False
        self._printed = now
        return True


def make_progress_bars(transient: bool = False) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    return Progress(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # A refresh thread would contend with training for the GIL.
        redirect_stdout=False,
        expand=True,
        transient=transient,
    )


class _ProgressCallback(Callback):
    def on_start(self, run: Run) -> None:
        self._meter = ThroughputMeter(run)
        settings = run.settings
        verb = f"Resuming at step {run.step:,}:" if run.step else "Training"
        print(
            f"{verb} {run.algorithm} on {run.env}, {settings.steps:,} steps, seed {settings.seed}, "
            f"{settings.engine}, in {run.path}",
            file=sys.stderr,
        )


class ProgressLines(_ProgressCallback):
    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._rate_limiter = LineRateLimiter()

    def on_progress(self, run: Run) -> None:
        status = self._meter.format_status(run)
        if self._rate_limiter.is_due():
            print(status, file=sys.stderr, flush=True)


class ProgressBar(_ProgressCallback):
    def __init__(self) -> None:
        self._bar = make_progress_bars()

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._task = self._bar.add_task("", total=run.settings.steps, completed=run.step)
        self._bar.start()

    def on_progress(self, run: Run) -> None:
        self._bar.update(self._task, completed=run.step, description=self._meter.format_status(run), refresh=True)

    def on_end(self, run: Run) -> None:
        self._bar.stop()


def make_progress_callback() -> Callback:
    return ProgressBar() if sys.stderr.isatty() else ProgressLines()
