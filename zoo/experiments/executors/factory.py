"""Choosing between the local and the Ray executor."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from zoo.experiments.executors.base import JobExecutor
from zoo.experiments.executors.local import LocalExecutor
from zoo.experiments.executors.ray_tasks import RayExecutor
from zoo.parallel.ray_connection import connect_to_ray
from zoo.utils.errors import ZooError


@contextmanager
def open_executor(max_jobs: int | None, ray_address: str | None, expected_jobs: int) -> Iterator[JobExecutor]:
    if max_jobs is not None and max_jobs < 1:
        raise ZooError(f"jobs should be at least 1, got {max_jobs}.")
    if ray_address:
        with connect_to_ray(ray_address) as ray, closing(RayExecutor(ray, max_jobs, expected_jobs)) as ray_executor:
            yield ray_executor
    else:
        with closing(LocalExecutor(max_jobs, expected_jobs)) as local_executor:
            yield local_executor
