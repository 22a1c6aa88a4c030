"""Settings of glibc's allocator under which a training step reuses the memory of the previous one."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from zoo.utils.resources import has_address_space_limit

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MADV_HUGEPAGE = 14
# In bytes. Larger blocks, such as a replay buffer, are still mapped on their own.
RETAINING_THRESHOLDS = {M_MMAP_THRESHOLD: 2**28, M_TRIM_THRESHOLD: 2**30}
# glibc can't report its thresholds. It raises them to these values by itself, as a process frees large blocks.
DEFAULT_THRESHOLDS = {M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}
# The heap's next 500 MiB use huge pages. Each block is below M_MMAP_THRESHOLD, and their sum below M_TRIM_THRESHOLD.
HUGE_PAGE_BLOCK_SIZES = (250 * 2**20, 250 * 2**20)

_is_retaining = False


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process until the outermost block ends.

    By default, glibc returns large blocks to the kernel, so each minibatch of images takes a page fault for every
    4 KiB that it uses. This does nothing with another C library, or if environment variables configure the allocator.
    """
    global _is_retaining
    if _is_retaining or _is_user_configured() or not (libc := _load_glibc()):
        yield
        return
    _is_retaining = True
    try:
        _set_thresholds(libc, DEFAULT_THRESHOLDS)  # An older glibc rejects a higher M_MMAP_THRESHOLD.
        _set_thresholds(libc, RETAINING_THRESHOLDS)
        if not has_address_space_limit():
            _advise_huge_pages(libc)
        yield
    finally:
        _is_retaining = False
        _set_thresholds(libc, DEFAULT_THRESHOLDS)
        libc.malloc_trim(ctypes.c_size_t(DEFAULT_THRESHOLDS[M_TRIM_THRESHOLD]))


def _set_thresholds(libc: ctypes.CDLL, thresholds: dict[int, int]) -> None:
    for parameter, value in thresholds.items():
        libc.mallopt(parameter, value)


def _advise_huge_pages(libc: ctypes.CDLL) -> None:
    """Extend the heap with untouched memory that takes huge pages when it is used, which saves TLB misses."""
    libc.malloc.restype = ctypes.c_void_p
    blocks = [(libc.malloc(ctypes.c_size_t(size)), size) for size in HUGE_PAGE_BLOCK_SIZES]
    for address, size in reversed(blocks):
        if address:
            start = address - address % mmap.PAGESIZE
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(address))


def _is_user_configured() -> bool:
    has_threshold = "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    return has_threshold or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None
