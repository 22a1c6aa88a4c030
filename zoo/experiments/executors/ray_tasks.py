"""Running jobs as Ray tasks. Nodes may not share the driver's disk, so directories are sent as archives."""

import io
import math
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle

from zoo.experiments.executors.base import POLL_INTERVAL_SECONDS, JobExecutor
from zoo.experiments.executors.jobs import Ended, Event, Job, run_job
from zoo.parallel.context import WorkerContext
from zoo.parallel.ray_connection import require_gpus
from zoo.registry.plugins import get_registry
from zoo.storage.run_directory import LOCK, RunDirectory
from zoo.utils.errors import ZooError
from zoo.utils.files import sync_to_disk

RAY_RESOURCE_UNITS = 10_000  # Ray accounts for a GPU in this many units.


class _Mailbox:
    """A Ray actor that buffers the tasks' events for the driver, and the driver's stop requests for the tasks."""

    def __init__(self) -> None:
        self._events: list[tuple[int, bytes]] = []
        self._stopped: set[int] = set()

    def post(self, job_id: int, event: bytes) -> bool:
        self._events.append((job_id, event))
        return job_id in self._stopped

    def stop(self, job_id: int) -> None:
        self._stopped.add(job_id)

    def collect(self) -> list[tuple[int, bytes]]:
        events, self._events = self._events, []
        return events


class RayExecutor(JobExecutor):
    def __init__(self, ray: Any, max_jobs: int | None, expected_jobs: int) -> None:
        super().__init__(max(1, int(ray.cluster_resources().get("CPU", 1))), max_jobs)
        self._ray, self._last_job_id = ray, 0
        self._max_concurrent_jobs = max(min(max_jobs or self.cores, expected_jobs), 1)
        self._tasks: dict[int, tuple[Job, Any]] = {}
        # The mailbox runs on the driver's node, so that losing another node loses only that node's runs.
        node_id = ray.get_runtime_context().get_node_id()
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._mailbox = ray.remote(num_cpus=0, scheduling_strategy=strategy)(_Mailbox).remote()
        self._shared_process_task = ray.remote(max_retries=0)(_run_on_node)
        self._single_use_process_task = ray.remote(max_retries=0, max_calls=1)(_run_on_node)

    def close(self) -> None:
        for _, task in self._tasks.values():
            self._ray.cancel(task, force=True)
        self._ray.kill(self._mailbox)

    def _start(self, job: Job) -> None:
        self._last_job_id += 1
        function = self._single_use_process_task if job.needs_new_process else self._shared_process_task
        function = function.options(**self._get_resource_request(job))
        archives = {"run": _create_archive(job.directory)} if RunDirectory(job.directory).exists else {}
        archives |= {"start": _create_archive(job.config.start_from)} if job.config.start_from else {}
        task = function.remote(*job.serialize(is_remote=True), archives, self._mailbox, self._last_job_id)
        self._tasks[self._last_job_id] = job, task

    def _get_resource_request(self, job: Job) -> dict[str, float]:
        """Concurrent runs divide the GPUs evenly. Ray queues a request that no node can meet indefinitely."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        gpu_fraction = 0.0
        if str(job.settings.get("device")).startswith("cuda"):
            jobs_per_gpu = math.ceil(self._max_concurrent_jobs / require_gpus(self._ray))
            gpu_fraction = max(RAY_RESOURCE_UNITS // jobs_per_gpu, 1) / RAY_RESOURCE_UNITS
            nodes = [node for node in nodes if node.get("GPU")]
        max_cpu_count = max((node.get("CPU", 0) for node in nodes), default=0)
        return {"num_cpus": min(self.cores_per_run or 1, max_cpu_count or 1), "num_gpus": gpu_fraction}

    def _request_stop(self, job: Job) -> None:
        self._mailbox.stop.remote(next(job_id for job_id, (candidate, _) in self._tasks.items() if candidate is job))

    def _receive(self) -> Iterator[tuple[Job, Event]]:
        ended, _ = self._ray.wait([task for _, task in self._tasks.values()], timeout=POLL_INTERVAL_SECONDS)
        for job_id, event in self._ray.get(self._mailbox.collect.remote()):
            if job_id in self._tasks:
                yield self._tasks[job_id][0], cloudpickle.loads(event)
        for job_id, (job, task) in list(self._tasks.items()):
            if task in ended:
                del self._tasks[job_id]
                yield job, self._fetch_result(job, task)

    def _fetch_result(self, job: Job, task: Any) -> Ended:
        try:
            message, archive = self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            return Ended(failure=f"Its Ray task failed. Every node needs zoo and what your code imports.\n{error}")
        except self._ray.exceptions.RayError as error:
            return Ended(failure=f"Its Ray worker or node was lost ({type(error).__name__}).")
        ended: Ended = cloudpickle.loads(message)
        if archive:
            _replace_directory(job.directory, archive)
        if ended.run:
            ended.run.path = job.directory
        return ended


def _run_on_node(
    context: WorkerContext, payload: bytes, archives: dict[str, bytes], mailbox: Any, job_id: int
) -> tuple[bytes, bytes | None]:
    import ray

    def post(event: Event) -> bool:
        return bool(ray.get(mailbox.post.remote(job_id, cloudpickle.dumps(event))))

    with TemporaryDirectory(prefix="zoo-run-") as scratch, ExitStack() as resources:
        run_path, start_path = Path(scratch, "run"), Path(scratch, "start")
        for name, archive in archives.items():
            zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(scratch, name))
        try:
            context.install(resources)
            job: Job = cloudpickle.loads(payload)
            algorithm = get_registry().get_algorithm(job.config.algorithm.name)  # Its presets have another path here.
        except ZooError as error:
            return cloudpickle.dumps(Ended(failure=str(error), is_user_error=True)), None
        config = replace(job.config, algorithm=algorithm, start_from=job.config.start_from and start_path)
        ended = run_job(replace(job, directory=run_path, config=config), post)
        if ended.failure:
            ended = ended._replace(failure=ended.failure.replace(str(run_path), str(job.directory)))
        should_return = RunDirectory(run_path).exists and not job.is_disposable
        return cloudpickle.dumps(ended), _create_archive(run_path) if should_return else None


def _create_archive(root: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for path in root.rglob("*"):
            if path.name != LOCK:
                archive.write(path, path.relative_to(root))
    return content.getvalue()


def _replace_directory(directory: Path, archive: bytes) -> None:
    """Replace `directory` with the archive's contents. The old one is removed only once the new one is on the disk."""
    new, old = (directory.with_name(f".{directory.name}.{suffix}") for suffix in ("new", "old"))
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(new)
    for path in (*new.rglob("*"), new):
        sync_to_disk(path)
    if directory.exists():
        directory.rename(old)
    new.rename(directory)
    shutil.rmtree(old, ignore_errors=True)
