import platform
import resource
import subprocess
import sys

import pytest

from zoo.utils import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")

BLOCK_SIZE = 30 * 2**20
COUNT_PAGE_FAULTS = """
import resource, sys
from zoo.utils import allocator

size = int(sys.argv[1])
with allocator.retain_freed_memory():
    blocks = [b"x" * size for _ in range(3)]
    blocks.clear()
    fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks.extend(b"y" * size for _ in range(3))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - fault_count)
"""


@pytest.fixture
def mallopt_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(allocator, "_set_thresholds", lambda libc, thresholds: calls.append(thresholds))
    return calls


def test_freed_block_is_reused_without_page_faults():
    # In a new process: the heap of this one may have untouched free blocks, which malloc would take first.
    fault_count = int(subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS, str(BLOCK_SIZE)]))
    assert fault_count < BLOCK_SIZE / resource.getpagesize() / 2


def test_only_outermost_block_restores_thresholds(mallopt_calls):
    with allocator.retain_freed_memory():
        with allocator.retain_freed_memory():
            pass
        assert mallopt_calls[-1] == allocator.RETAINING_THRESHOLDS
    assert mallopt_calls[-1] == allocator.DEFAULT_THRESHOLDS


def test_environment_variable_takes_precedence(mallopt_calls, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "100000")
    with allocator.retain_freed_memory():
        assert mallopt_calls == []
