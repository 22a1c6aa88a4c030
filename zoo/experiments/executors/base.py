"""The scheduling loop that the local and Ray executors share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from zoo.experiments.executors.jobs import Ended, Event, Job, LogMessage, Started
from zoo.experiments.progress import ProgressReporter
from zoo.utils.signals import defer_stop_signals

POLL_INTERVAL_SECONDS = 0.1


class JobExecutor(ABC):
    """Runs up to `max_jobs` jobs concurrently, or by default as many as fit on `cores`."""

    def __init__(self, cores: int, max_jobs: int | None) -> None:
        self.cores, self.max_jobs = cores, max_jobs
        self.running: list[Job] = []
        self.stopping: set[Job] = set()
        self.cores_per_run: int | None = None
        self._logged_messages: set[str] = set()

    @property
    def capacity(self) -> int:
        return self.max_jobs or max(1, self.cores // (self.cores_per_run or 1))

    def run(
        self, next_job: Callable[[], Job | None], listener: Callable[[Job, Event], None], reporter: ProgressReporter
    ) -> int | None:
        """Run jobs until `next_job` has no more. Return the number of the signal that interrupted them, if any."""
        with defer_stop_signals() as request, reporter:
            while True:
                # A run keeps the threads that it would have alone, and their count is unknown until one has started.
                limit = self.capacity if self.cores_per_run else 1
                while not request.signal_number and len(self.running) < limit and (job := next_job()):
                    self._start(job)
                    self.running.append(job)
                if not self.running:
                    return request.signal_number
                for job in self.running if request.signal_number else ():
                    self.stop(job)
                for job, event in self._receive():
                    self._handle_event(job, event)
                    reporter.show(job, event)
                    listener(job, event)

    def stop(self, job: Job) -> None:
        if job not in self.stopping:
            self.stopping.add(job)
            self._request_stop(job)

    def _handle_event(self, job: Job, event: Event) -> None:
        if isinstance(event, Started):
            self.cores_per_run = max(event.cores, self.cores_per_run or 1)
        elif isinstance(event, LogMessage) and event.text not in self._logged_messages:
            self._logged_messages.add(event.text)
            logging.getLogger("zoo").log(event.level, "%s", event.text)
        elif isinstance(event, Ended):
            self.running.remove(job)
            self.stopping.discard(job)

    @abstractmethod
    def _start(self, job: Job) -> None: ...

    @abstractmethod
    def _request_stop(self, job: Job) -> None: ...

    @abstractmethod
    def _receive(self) -> Iterator[tuple[Job, Event]]:
        """Wait briefly for events. A job's last event is `Ended`, even if its worker has died."""
