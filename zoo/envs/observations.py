"""Copying observations into arrays, with one row per environment."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zoo.envs.spaces import ACTION_MASK, Array, Leaf
from zoo.utils.arrays import AnyArray, get_namespace, is_tensor, to_numpy
from zoo.utils.errors import ZooError

MAX_DESCRIPTION_LENGTH = 100

ArrayFactory = Callable[[tuple[int, ...], Any], AnyArray]
"""Returns zeros of a shape and a NumPy dtype."""


class InvalidValueError(ZooError):
    """`actual` describes a value from an environment, and `expected` is a sentence that gives the valid form."""

    def __init__(self, actual: str, expected: str) -> None:
        super().__init__(actual, expected)
        self.actual, self.expected = actual, expected

    def __str__(self) -> str:
        return f"Got {self.actual}. {self.expected}"

    def explain(self, method: str, env_name: str, step: int) -> ZooError:
        return ZooError(f"{method}() of {env_name} returned {self.actual} at step {step:,}. {self.expected}")


class ObservationRows:
    """One `[row_count, *leaf.shape]` array per leaf. They are written in place, so tensor views stay current."""

    def __init__(self, leaves: Sequence[Leaf], row_count: int, zeros: ArrayFactory = np.zeros) -> None:
        self.leaves = leaves
        self.arrays = [zeros((row_count, *leaf.shape), leaf.dtype) for leaf in leaves]
        self.has_mask = leaves[-1].name == ACTION_MASK
        self._is_plain = len(leaves) == 1 and not leaves[0].path
        self._plain_shape, self._plain_dtype = leaves[0].shape, leaves[0].space.dtype
        pairs = list(zip(leaves, self.arrays, strict=True))
        self._integers = [(leaf, array) for leaf, array in pairs if leaf.kind == "integer"]
        scalars = [leaf for leaf, _ in self._integers if not leaf.shape]
        self._scalar_ranges = {leaf.name: range(int(leaf.start), int(leaf.start) + leaf.choices[0]) for leaf in scalars}
        self._floats = [(leaf, array) for leaf, array in pairs if leaf.dtype.kind == "f"]

    def __len__(self) -> int:
        return len(self.arrays[0])

    def write(self, row: int, observation: Any, mask: Any = None) -> None:
        is_array = self._is_plain and type(observation) is np.ndarray
        if is_array and observation.dtype is self._plain_dtype and observation.shape == self._plain_shape:
            self.arrays[0][row] = observation
            return
        for leaf, array in zip(self.leaves, self.arrays, strict=True):
            value = read_leaf(leaf, observation, mask)
            if value.shape != leaf.shape:
                squeezed_shape = tuple(size for size in leaf.shape if size != 1)
                if value.size != leaf.size or (value.ndim > 1 and np.squeeze(value).shape != squeezed_shape):
                    actual = f"an {leaf.name} of shape {value.shape}"
                    raise InvalidValueError(actual, f"Its space has the shape {leaf.shape}.")
                value = value.reshape(leaf.shape)
            array[row] = value

    def check_choices(self, row: int) -> None:
        for leaf, array in self._integers:
            # For one number, a range is twenty times faster than NumPy.
            if not (leaf.is_in_range(array[row]) if leaf.shape else array.item(row) in self._scalar_ranges[leaf.name]):
                actual = f"{leaf.name}={describe_value(array[row].tolist())}"
                raise InvalidValueError(actual, f"That is outside {_join_lines(leaf.space)}.")

    def find_invalid_row(self) -> tuple[int, InvalidValueError] | None:
        """Return the first row with a non-finite or out-of-range value. Valid rows cost one batched test per leaf."""
        for leaf, array in self._floats:
            if not (is_finite := np.isfinite(array)).all():
                index = tuple(np.argwhere(~is_finite)[0])
                actual = f"a non-finite observation ({array[index]} in {leaf.name})"
                return int(index[0]), InvalidValueError(actual, "Observations must be finite.")
        if not all(leaf.is_in_range(array) for leaf, array in self._integers):
            for row in range(len(self)):
                try:
                    self.check_choices(row)
                except InvalidValueError as error:
                    return row, error
        return None

    def copy_row(self, row: int) -> list[Array]:
        return [array[row].copy() for array in self.arrays]


def read_leaf(leaf: Leaf, observation: Any, mask: Any, keeps_tensors: bool = False) -> AnyArray:
    """Return the value of `leaf` as `leaf.dtype`. A cast to an integer dtype must not change any value.

    With `keeps_tensors`, a tensor is returned as it is, unless only its values could show that the cast is exact.
    """
    try:
        value = _join_mask(mask) if leaf.name == ACTION_MASK else leaf.get_value(observation)
        if value is None:
            raise TypeError("it is None")
        if is_tensor(value):
            if keeps_tensors and (leaf.dtype.kind == "f" or leaf.kind == "binary" or not value.is_floating_point()):
                return value
            value = to_numpy(value)
        if leaf.dtype.kind == "f":
            return np.asarray(value, leaf.dtype)
        array = np.asarray(value)
        if array.dtype == leaf.dtype or array.dtype == leaf.space.dtype or array.dtype.kind == "b":
            return array.astype(leaf.dtype, copy=False)
        with np.errstate(invalid="ignore"):
            converted = array.astype(leaf.dtype)
    except (IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        actual = f"no valid {leaf.name} in {describe_value(mask if leaf.name == ACTION_MASK else observation)}"
        reason = _join_lines(f"{type(error).__name__}: {error}")
        raise InvalidValueError(f"{actual} ({reason})", f"Its space is {_join_lines(leaf.space)}.") from None
    if changed_values := array[converted != array][:1].tolist():
        raise InvalidValueError(
            f"{describe_value(changed_values[0])} in an {leaf.name} of dtype {array.dtype}",
            f"Its space has the dtype {leaf.space.dtype}: return integers in range, or declare a float32 Box.",
        )
    return converted


def describe_value(value: Any) -> str:
    """Return a truncated, single-line repr."""
    text = _join_lines(reprlib.Repr(maxother=MAX_DESCRIPTION_LENGTH).repr(value))
    return text if len(text) <= MAX_DESCRIPTION_LENGTH else f"{text[:MAX_DESCRIPTION_LENGTH]}..."


def _join_lines(value: object) -> str:
    return " ".join(str(value).split())


def _join_mask(mask: Any) -> Any:
    if mask is None:
        expected = "The setting action_mask needs info['action_mask'] or an action_masks() method."
        raise InvalidValueError("no mask", expected)
    # Gymnasium gives a MultiDiscrete space one mask per dimension.
    is_ragged = isinstance(mask, tuple) and np.ndim(mask[0]) > 0
    return (get_namespace(mask[0]) if is_tensor(mask[0]) else np).concatenate(mask, -1) if is_ragged else mask
