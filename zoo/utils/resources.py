"""The memory and CPU time that this process may use, under cgroup (container) and `ulimit` limits."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

PROCESS_DIRECTORY = Path("/proc/self")


def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limits and what `ulimit -v` and `-d` leave, in bytes."""
    limits = [psutil.virtual_memory().total, *_get_rlimit_headrooms()]
    for directory in _find_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max") + _read_integers(directory / "memory.limit_in_bytes")
    return min(limits)


def has_address_space_limit() -> bool:
    """Whether `ulimit -v` or `-d` is set, under which memory counts even if it is never touched."""
    return bool(_get_rlimit_headrooms())


def get_cpu_quota() -> int | None:
    """Return the cgroup CPU quota in cores, rounded up, or None if there is no quota."""
    core_counts = []
    for directory in _find_cgroup_directories("cpu"):
        version_1 = _read_integers(directory / "cpu.cfs_quota_us") + _read_integers(directory / "cpu.cfs_period_us")
        match _read_integers(directory / "cpu.max") or version_1:
            case [quota, period] if quota > 0 and period > 0:
                core_counts.append(math.ceil(quota / period))
    return min(core_counts, default=None)


def _get_rlimit_headrooms() -> list[int]:
    """Mapped libraries count against these limits, and torch's take gigabytes, so current usage is subtracted."""
    if sys.platform != "linux":
        return []
    import resource

    usage = psutil.Process().memory_info()
    used_bytes = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: usage.data}
    soft_limits = {kind: resource.getrlimit(kind)[0] for kind in used_bytes}
    return [max(limit - used_bytes[kind], 0) for kind, limit in soft_limits.items() if limit != resource.RLIM_INFINITY]


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup for `controller` (v1 and v2) and its ancestors, whose limits also apply."""
    cgroup_paths = {}
    for line in _read_text(PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROCESS_DIRECTORY / "mountinfo").splitlines():
        # ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem in cgroup_paths and (filesystem == "cgroup2" or controller in options.split(",")):
            root, mount_point = mount_fields.split(" ")[3:5]
            cgroup = cgroup_paths[filesystem]
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, each) for each in (relative, *relative.parents))


def _read_integers(path: Path) -> list[int]:
    """Return no values if `path` is missing or holds `max`, which means unlimited."""
    with suppress(ValueError):
        return [int(word) for word in _read_text(path).split()]
    return []


def _read_text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    return ""


def count_usable_cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return min(allowed, get_cpu_quota() or allowed, max(psutil.cpu_count(logical=False) or allowed, 2))
