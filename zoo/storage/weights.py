"""Reading and writing a module's tensors as safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import nn

from zoo.envs.spaces import Array
from zoo.storage.documents import require_file
from zoo.utils.errors import DivergedError, ZooError
from zoo.utils.files import write_atomically

MAX_BYTES = 2**32


def get_module_arrays(module: nn.Module) -> dict[str, Array]:
    """Return the state dict as NumPy arrays. On the CPU, they are views of the module's tensors."""
    return {name: tensor.numpy(force=True) for name, tensor in module.state_dict().items()}


def load_module(module: nn.Module, arrays: Mapping[str, Array]) -> None:
    """Copy `arrays` into the existing tensors, so that optimisers and compiled updates keep valid references."""
    current = module.state_dict()
    if mismatched := current.keys() ^ arrays.keys():
        raise ZooError(
            f"the tensor {min(mismatched)[:200]!r} is {'missing' if min(mismatched) in current else 'unexpected'}"
        )
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for name, tensor in tensors.items():
        actual, expected = (f"{each.dtype} {list(each.shape)}" for each in (tensor, current[name]))
        if actual != expected:
            raise ZooError(f"the tensor {name!r} is {actual}, where {expected} is expected")
    module.load_state_dict(tensors)


def find_non_finite(arrays: Mapping[str, Array]) -> str | None:
    return next((name for name, array in arrays.items() if not np.isfinite(array).all()), None)


def require_finite(weights: dict[str, Array]) -> dict[str, Array]:
    if name := find_non_finite(weights):
        raise DivergedError(f"the weights {name} are not finite")
    return weights


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # safetensors writes the wrong element order for an array that isn't contiguous.
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with write_atomically(path) as partial:
        try:
            save_file(contiguous, partial)
        except SafetensorError as error:
            raise OSError(f"{path} can't be written: {error}") from error


def read_arrays(path: Path, max_bytes: int | None = MAX_BYTES, prefixes: tuple[str, ...] = ("",)) -> dict[str, Array]:
    """Read the tensors whose names start with one of `prefixes`."""
    require_file(path, max_bytes)
    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefixes)}  # noqa: SIM118
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise ZooError(f"{path} is damaged: {str(error)[:200]}.") from None
