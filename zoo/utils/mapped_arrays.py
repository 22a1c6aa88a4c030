"""Memory-mapped checkpoint arrays, so that restoring a replay buffer does not hold it in memory twice."""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

CHUNK_BYTES = 2**22
HEADER_LENGTH_BYTES = 8


class _CheckpointMapping(mmap.mmap):
    """A distinct type, so that `copy_rows` never discards pages of a mapping that other code created."""


def map_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of a safetensors file. Those over `CHUNK_BYTES` are copy-on-write views of the file."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        mapping = _CheckpointMapping(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data_offset = HEADER_LENGTH_BYTES + header_length
    header = json.loads(mapping[HEADER_LENGTH_BYTES:data_offset])
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        offset = data_offset + entry["data_offsets"][0]
        view = np.ndarray(entry["shape"], _parse_dtype(entry["dtype"]), mapping, offset)
        arrays[name] = view if view.nbytes > CHUNK_BYTES else view.copy()
    _release_pages(np.ndarray(len(mapping), np.uint8, mapping))
    return arrays


def copy_rows(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Do `destination[...] = source` in chunks along axis 0, releasing each chunk's pages if `source` is mapped.

    A mapped `source` (or a slice of one) stays readable, but in-place changes to it are discarded.
    """
    if destination.shape != source.shape:
        raise ValueError(f"destination has shape {destination.shape}, but source has shape {source.shape}.")
    if source.nbytes <= CHUNK_BYTES:
        destination[...] = source
        return
    row_count = max(CHUNK_BYTES // source[0].nbytes, 1)
    for start in range(0, len(source), row_count):
        destination[start : start + row_count] = chunk = source[start : start + row_count]
        _release_pages(chunk)


def _release_pages(array: NDArray[Any]) -> None:
    """Remove the pages that lie entirely within `array` from the resident set. They are read again on demand."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, _CheckpointMapping) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    mapping_address = np.frombuffer(owner, np.uint8).ctypes.data
    start, end = (address - mapping_address for address in byte_bounds(array))
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)


def _parse_dtype(code: str) -> np.dtype[Any]:
    """Convert a safetensors code such as `F32`, `U8` or `BOOL`."""
    return np.dtype(np.bool_ if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")
