"""Reading the batched results of a `gymnasium.vector.VectorEnv`, and checking them against its contract."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from zoo.envs.observations import InvalidValueError, ObservationRows, describe_value, read_leaf
from zoo.envs.spaces import ACTION_MASK, Leaf
from zoo.utils.arrays import AnyArray, get_namespace, is_tensor, make_zeros, to_device

if TYPE_CHECKING:
    import torch

# The second name is that of Gymnasium 0.29, which ManiSkill keeps.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


class BatchReader:
    """Copies values into tensors on `device`, or into NumPy arrays if it is None. Simulators reuse their own."""

    def __init__(self, leaves: Sequence[Leaf], env_count: int, device: torch.device | None) -> None:
        self.leaves, self.env_count, self.device = leaves, env_count, device

    def make_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> AnyArray:
        return make_zeros(shape, dtype, self.device)

    def read_column(self, name: str, values: Any, dtype: DTypeLike) -> AnyArray:
        """Return a copy of the rewards or flags `values`, shaped `[n_envs]`."""
        column = self.make_zeros((self.env_count,), dtype)
        try:
            column[...] = to_device(values, self.device).reshape(self.env_count)
        except RuntimeError, TypeError, ValueError:
            expected = f"{name} must have one number for each of the {self.env_count} environments."
            raise InvalidValueError(f"{name}={describe_value(values)}", expected) from None
        return column

    def read_observations(self, targets: Sequence[AnyArray], observation: Any, mask: Any) -> None:
        """Copy each leaf of the batch `observation` into its target. A `mask` of None allows every action."""
        for leaf, target in zip(self.leaves, targets, strict=True):
            if leaf.name == ACTION_MASK and mask is None:
                target[...] = 1
                continue
            if leaf.name == ACTION_MASK and _is_object_array(mask):  # Gymnasium does not stack tuples or lists.
                mask = [np.ones(leaf.shape) if row is None else read_leaf(leaf, None, row) for row in mask]
            values = read_leaf(leaf, observation, mask, keeps_tensors=self.device is not None)
            if values.shape != target.shape:
                expected_shape, shape = tuple(target.shape), tuple(values.shape)
                if [size for size in shape if size != 1] != [size for size in expected_shape if size != 1]:
                    expected = f"A batch of its space has the shape {expected_shape}."
                    raise InvalidValueError(f"an {leaf.name} of shape {shape}", expected)
            target[...] = (to_device(values, self.device) if self.device else values).reshape(target.shape)

    def read_final_observations(self, targets: Sequence[AnyArray], final: Any, mask: Any) -> None:
        """Like `read_observations`, for `info["final_obs"]`: a whole batch, or objects with None for other rows."""
        if not _is_object_array(final):
            self.read_observations(targets, final, mask)
            return
        leaves = [leaf for leaf in self.leaves if leaf.name != ACTION_MASK]
        indices = [index for index, observation in enumerate(final) if observation is not None]
        rows = ObservationRows(leaves, len(indices))
        for row, index in enumerate(indices):
            rows.write(row, final[index])
        for target, array in zip(targets, rows.arrays, strict=False):
            target[indices] = to_device(array, self.device)
        if len(leaves) < len(self.leaves):
            BatchReader(self.leaves[-1:], self.env_count, self.device).read_observations(targets[-1:], None, mask)

    def read_numeric_info(self, info: Mapping[Any, Any]) -> dict[Any, AnyArray]:
        """Return a `[n_envs]` column for each number in `info`. It is NaN where Gymnasium's `_key` marks it absent."""
        columns = {}
        for key, values in info.items():
            if str(key).startswith("_"):
                continue
            if isinstance(values, numbers.Real):
                values = np.full(self.env_count, values)
            is_numeric = is_tensor(values) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf")
            if is_numeric and tuple(values.shape) in [(self.env_count,), (self.env_count, 1)]:
                columns[key] = column = self.read_column(key, values, np.float64)
                if (is_present := info.get(f"_{key}")) is not None:
                    is_present = self.read_column(f"_{key}", is_present, np.bool_)
                    columns[key] = get_namespace(column).where(is_present, column, np.nan)
        return columns


def find_final_observations(info: Mapping[Any, Any]) -> Any:
    return next((info[key] for key in FINAL_OBSERVATION_KEYS if info.get(key) is not None), None)


def find_tensor_device(observation: Any, leaf: Leaf) -> torch.device | None:
    """Return the device of the batch `observation`, or None if its `leaf` is not a tensor."""
    try:
        values = leaf.get_value(observation)
    except IndexError, KeyError, TypeError:
        return None  # Reading it reports the cause.
    return values.device if is_tensor(values) else None


def _is_object_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == object
