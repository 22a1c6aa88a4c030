import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from zoo.utils import resources
from zoo.utils.mapped_arrays import copy_rows, map_arrays
from zoo.utils.resources import count_usable_cores

MIB = 2**20
UNLIMITED = 9223372036854771712
V1_MOUNTS = "1 0 0:1 {0} {1}/memory rw - cgroup cgroup rw,memory\n2 0 0:2 {0} {1}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
V2_MOUNTS = "1 0 0:1 {0} {1} rw shared:9 - cgroup2 cgroup2 rw"
CGROUPS = {
    "v2 container": ("0::/", V2_MOUNTS, "/", {"memory.max": 64 * MIB, "cpu.max": "50000 100000"}),
    "v2 ancestor": (
        "0::/job/step",
        V2_MOUNTS,
        "/",
        {"job/memory.max": 64 * MIB, "job/cpu.max": "100000 100000"}
        | {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000"},
    ),
    "v1 container": (
        "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
        V1_MOUNTS,
        "/docker/a",
        {"memory/memory.limit_in_bytes": 64 * MIB, "cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000},
    ),
    "v1 host": (
        "4:memory:/job\n2:cpu,cpuacct:/job",
        V1_MOUNTS,
        "/",
        {"memory/memory.limit_in_bytes": UNLIMITED, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/job/memory.limit_in_bytes": 64 * MIB, "cpu/job/cpu.cfs_quota_us": 9, "cpu/job/cpu.cfs_period_us": 9},
    ),
}


@pytest.fixture
def process_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path)
    return tmp_path


@pytest.mark.parametrize("layout", CGROUPS)
def test_memory_limit_and_usable_cores_obey_cgroups(layout, process_directory):
    membership, mounts, root, files = CGROUPS[layout]
    files = files | {"cgroup": membership, "mountinfo": mounts.format(root, process_directory)}
    for name, content in files.items():
        (process_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (process_directory / name).write_text(f"{content}\n")
    assert resources.get_memory_limit() == 64 * MIB
    assert resources.get_cpu_quota() == count_usable_cores() == 1


def test_limits_without_cgroups_match_hardware(process_directory):
    assert resources.get_memory_limit() == psutil.virtual_memory().total
    assert resources.get_cpu_quota() is None


def test_memory_limit_subtracts_usage_from_rlimit(process_directory, monkeypatch):
    limit = psutil.Process().memory_info().vms + 512 * MIB
    limits = {resource.RLIMIT_AS: (limit, limit)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (resource.RLIM_INFINITY,) * 2))
    assert resources.get_memory_limit() == pytest.approx(512 * MIB, abs=32 * MIB)


def test_map_arrays_is_copy_on_write(tmp_path):
    dtypes = ["bool", "uint8", "int8", "int16", "uint32", "int64", "uint64", "float16", "float32", "float64"]
    expected = {dtype: np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes}
    expected |= {"scalar": np.array(7), "large": np.arange(2 * MIB, dtype=np.int32), "empty": np.zeros((0, 2), bool)}
    save_file(expected, tmp_path / "arrays")
    for array in map_arrays(tmp_path / "arrays").values():
        array[...] = 0
    actual = map_arrays(tmp_path / "arrays")
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


def test_copy_rows_releases_mapped_pages(tmp_path):
    expected = np.random.default_rng(0).integers(256, size=(9001, 84, 84), dtype=np.uint8)  # 61 MiB
    save_file({"frames": expected}, tmp_path / "arrays")
    destination = np.ones_like(expected)
    resident_bytes = psutil.Process().memory_info().rss
    source = map_arrays(tmp_path / "arrays")["frames"]
    copy_rows(destination[:-5], source[5:])
    assert psutil.Process().memory_info().rss - resident_bytes < 16 * MIB
    assert np.array_equal(destination[:-5], expected[5:]) and np.array_equal(source, expected)


# The replay buffer takes 250 MiB.
RESUME_AND_REPORT_PEAK = """
import gc, resource, numpy as np, gymnasium as gym, zoo
from support import train_tiny
from toy_envs import Constant

class LargeFrames(Constant):
    observation_space = gym.spaces.Box(-1, 1, (2**15,))

    def reset(self, **options):
        return np.ones(2**15, np.float32), {}

    def step(self, action):
        return np.ones(2**15, np.float32), 0.0, False, False, {}

train_tiny("td3", LargeFrames, steps=2000, warmup_steps=9999, hidden=[1], max_episode_steps=300, out="run")
training_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
gc.collect()
zoo.resume("run", env=LargeFrames, steps=2001, progress=False)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - training_peak) // 1024)
"""


@pytest.mark.slow
def test_resume_does_not_duplicate_replay_buffer():
    result = subprocess.run([sys.executable, "-c", RESUME_AND_REPORT_PEAK], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 80  # MiB
