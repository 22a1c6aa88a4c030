"""NumPy arrays in memory that several processes map."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MEMORY_DIRECTORY = Path("/dev/shm")


class SharedArrays:
    """Arrays that are backed by files in `directory`. Pickle this object to map them in another process."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._count = directory, 0

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return a new array of zeros. Writing them out reports a full file system now, and not by a signal later."""
        path, self._count = self._directory / f"{self._count}.npy", self._count + 1
        np.save(path, np.zeros(shape, dtype))
        return np.asarray(np.load(path, mmap_mode="r+"))

    def map_arrays(self) -> Iterator[NDArray[Any]]:
        """Yield each array, in the order of allocation."""
        for index in range(self._count):
            yield np.asarray(np.load(self._directory / f"{index}.npy", mmap_mode="r+"))


@contextmanager
def create_shared_arrays() -> Iterator[SharedArrays]:
    """The files are deleted after the block, so a killed run leaves none. Arrays that are mapped stay valid."""
    parent = MEMORY_DIRECTORY if MEMORY_DIRECTORY.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="zoo-", dir=parent, ignore_cleanup_errors=True) as directory:
        yield SharedArrays(Path(directory))
