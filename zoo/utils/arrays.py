"""The few operations in which NumPy arrays and torch tensors differ, so that other code can take either.

Environment workers import this module, so it imports torch only once it has been given a tensor or a device.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    import torch

AnyArray = Any
"""A NumPy array, or a tensor on any device."""


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def get_namespace(array: AnyArray) -> Any:
    """Return the module whose functions take `array`: `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def make_zeros(shape: tuple[int, ...], dtype: DTypeLike, device: torch.device | None) -> AnyArray:
    """Return a tensor on `device`, or a NumPy array if it is None."""
    if device is None:
        return np.zeros(shape, dtype)
    return import_module("torch").from_numpy(np.zeros(0, dtype)).new_zeros(shape, device=device)


def to_numpy(value: Any) -> NDArray[Any]:
    """Return `value` as a NumPy array. For a tensor on a GPU, this waits for the device."""
    return np.asarray(value.numpy(force=True) if is_tensor(value) else value)


def to_device(value: Any, device: torch.device | None) -> AnyArray:
    """Return `value` as a tensor on `device`, without waiting for it, or as a NumPy array if `device` is None."""
    if device is None:
        return to_numpy(value)
    tensor = value.detach() if is_tensor(value) else import_module("torch").from_numpy(np.array(value, order="C"))
    return tensor.to(device, non_blocking=device.type != "cpu")


def assign(target: AnyArray, values: Any) -> None:
    """Copy `values`, of either kind, into `target`."""
    target[...] = to_device(values, target.device if is_tensor(target) else None)


def copy_array(array: AnyArray) -> AnyArray:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def take_rows(array: AnyArray, index: AnyArray) -> AnyArray:
    """Return `array[index]`. NumPy's `take` costs a third of its indexing."""
    return array.take(index, 0) if type(array) is np.ndarray else array[index]


def expand_mask(mask: AnyArray, array: AnyArray) -> AnyArray:
    """Return `mask`, shaped `[rows]`, with the axes that broadcast it against `array`, shaped `[rows, ...]`."""
    return mask.reshape(-1, *[1] * (array.ndim - 1))
