from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from zoo.distributed.services import Service
from zoo.experiments.executors.ray_tasks import RayExecutor
from zoo.utils.errors import ZooError

UV_RUN = """
import ray
from ray._private.runtime_env import uv_runtime_env_hook
from zoo.parallel.ray_connection import connect_to_ray

uv_runtime_env_hook._get_uv_run_cmdline = lambda: ["uv", "run", "zoo"]
uv_runtime_env_hook.hook = lambda runtime_env: {**runtime_env, "working_dir": "."}
with connect_to_ray("local"):
    print("working_dir" in ray.get_runtime_context().runtime_env)
"""


def create_fake_ray(*nodes):
    ray = MagicMock()
    ray.nodes.return_value = [{"Alive": True, "Resources": node} for node in nodes]
    ray.cluster_resources.return_value = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    return ray


def request_resources(ray, device, job_count, max_jobs=None, thread_count=1):
    executor = RayExecutor(ray, max_jobs, job_count)
    executor.cores_per_run = thread_count
    return executor._get_resource_request(SimpleNamespace(settings={"device": device}))


@pytest.mark.parametrize(
    ("gpu_count", "job_count", "max_jobs", "expected"),
    [(1, 4, None, 0.25), (1, 30, None, 0.125), (1, 30, 6, 0.1666), (4, 4, None, 1), (2, 3, None, 0.5)],
)
def test_ray_executor_shares_gpus_among_concurrent_runs(gpu_count, job_count, max_jobs, expected):
    ray = create_fake_ray({"CPU": 8, "GPU": gpu_count})
    assert request_resources(ray, "cuda", job_count, max_jobs) == {"num_cpus": 1, "num_gpus": expected}


def test_ray_executor_caps_cpus_at_largest_node():
    ray = create_fake_ray({"CPU": 4}, {"CPU": 2, "GPU": 1})
    assert request_resources(ray, "cpu", 1, thread_count=6) == {"num_cpus": 4, "num_gpus": 0}
    assert request_resources(ray, "cuda", 1, thread_count=6) == {"num_cpus": 2, "num_gpus": 1}


def test_cuda_is_rejected_on_cluster_without_gpus():
    ray = create_fake_ray({"CPU": 8})
    with pytest.raises(ZooError, match="cluster has no GPU"):
        request_resources(ray, "cuda", 4)
    with pytest.raises(ZooError, match="cluster has no GPU"):
        Service(ray, "Learner 0", get_factory=None, context=None, num_gpus=0.5)


@pytest.mark.slow
def test_connecting_under_uv_run_uploads_no_directory(sandbox):
    assert sandbox.python(UV_RUN).stdout == "False\n"
