"""Running jobs concurrently in local worker processes."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait

import cloudpickle

from zoo.experiments.executors.base import POLL_INTERVAL_SECONDS, JobExecutor
from zoo.experiments.executors.jobs import Ended, Event, Heartbeat, Job, Progressed, Started, run_job
from zoo.parallel.context import WorkerContext
from zoo.parallel.worker import Worker, serve_requests
from zoo.utils.resources import count_usable_cores


class LocalExecutor(JobExecutor):
    def __init__(self, max_jobs: int | None, expected_jobs: int) -> None:
        super().__init__(count_usable_cores(), max_jobs)
        # These import torch concurrently, while the first job determines how many runs fit.
        self._unused = [Worker(_serve_jobs, "The worker") for _ in range(min(max_jobs or self.cores, expected_jobs))]
        self._idle: list[Worker] = []
        self._busy: dict[Job, Worker] = {}

    def close(self) -> None:
        workers = [*self._unused, *self._idle, *self._busy.values()]
        for worker in self._unused:
            worker.process.kill()
        for worker in workers:
            worker.connection.close()  # All at once, since each takes a moment to exit.
        for worker in workers:
            worker.close()

    def _start(self, job: Job) -> None:
        context, payload = job.serialize()
        if self._idle and not job.needs_new_process:
            self._busy[job] = self._idle.pop()
        else:
            self._busy[job] = self._unused.pop(0) if self._unused else Worker(_serve_jobs, "The worker")
            if self._idle:
                self._idle.pop().close()
        self._busy[job].request("run", context, payload)

    def _request_stop(self, job: Job) -> None:
        self._busy[job].request("stop")

    def _receive(self) -> Iterator[tuple[Job, Event]]:
        ready = wait([worker.connection for worker in self._busy.values()], POLL_INTERVAL_SECONDS)
        for job, worker in list(self._busy.items()):
            if worker.connection not in ready:
                continue
            try:
                event = cloudpickle.loads(worker.receive())
            except Exception as error:
                event = Ended(failure=str(error))
            if isinstance(event, Ended):
                del self._busy[job]
                if event.failure and not event.is_user_error:
                    worker.close()
                else:
                    self._idle.append(worker)
            yield job, event


class _JobServer:
    """The object that a worker serves. Events precede the response to `run`, and each message is a pickled `Event`."""

    def __init__(self, connection: Connection, resources: ExitStack) -> None:
        self._connection, self._resources = connection, resources

    def run(self, context: WorkerContext, payload: bytes) -> bytes:
        context.install(self._resources)
        return bytes(cloudpickle.dumps(run_job(cloudpickle.loads(payload), self._post_event)))

    def stop(self) -> bytes:
        """Ignore a stop request that arrived just after its run had ended."""
        return bytes(cloudpickle.dumps(Heartbeat()))

    def _post_event(self, event: Event) -> bool:
        """The only request that can arrive during a run is `stop`."""
        self._connection.send(cloudpickle.dumps(event))
        can_stop = isinstance(event, Started | Progressed | Heartbeat)
        return can_stop and self._connection.poll() and bool(self._connection.recv())


def _serve_jobs(connection: Connection) -> None:
    importlib.import_module("zoo.api")
    gc.freeze()  # Garbage collection then skips torch's objects, which speeds up both training and the exit.
    serve_requests(lambda resources: _JobServer(connection, resources), connection)
