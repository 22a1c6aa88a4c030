"""Running statistics that normalise observations and rewards."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.buffer import Buffer
from zoo.data.moments import RunningMeanVariance, SparseMeanVariance
from zoo.data.rewards import RewardStatistics
from zoo.envs.spaces import Leaf
from zoo.nn.encoders import Observation
from zoo.nn.policy import Policy
from zoo.utils.arrays import AnyArray, assign, get_namespace, take_rows, to_device

IMAGES_PER_CHUNK = 256
# NumPy reduces many short rows several times faster where each feature is contiguous.
MIN_ROWS_FOR_COLUMN_ORDER = 4096


class Statistics(nn.Module):
    """The buffer holds raw values; batches are normalised as they are used, with current statistics.

    A `reward_scale` of None is `auto`. `storage` is the device of the buffer's tensors, or None for NumPy arrays.
    """

    reward_factor: Tensor
    reward_scale: Tensor

    def __init__(
        self,
        policy: Policy,
        n_envs: int,
        gamma: float,
        normalize_rewards: bool,
        reward_scale: float | None,
        storage: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.preprocessor, self.leaves, self._storage = policy.preprocessor, policy.task.leaves, storage
        self._leaves_by_name = {leaf.name: leaf for leaf in self.leaves}
        self._normalizers = self.preprocessor.normalizers
        moments_class = SparseMeanVariance if self.preprocessor.is_robust else RunningMeanVariance
        self._moments = {name: moments_class(self._leaves_by_name[name].shape, storage) for name in self._normalizers}
        self._declared_ranges = {
            name: to_device(self._leaves_by_name[name].declared_range, storage) for name in self._normalizers
        }
        self._rewards = RewardStatistics(n_envs, gamma, normalize_rewards, reward_scale is None, storage)
        self.seen_time = np.zeros((), np.int64)
        self.register_buffer("reward_factor", torch.ones(()))
        self.register_buffer("reward_scale", torch.tensor(reward_scale or 1.0), persistent=False)

    def update_from_buffer(self, buffer: Buffer) -> None:
        """Update the statistics, and the policy's normalisers, with the steps stored since the last call."""
        times = np.arange(max(int(self.seen_time), buffer.oldest_time), buffer.time)
        is_first_call, self.seen_time[...] = not self.seen_time, buffer.time
        buffer.unseen_peak_reward = 0.0
        if not len(times):
            return
        index = buffer.index_rows(times)
        valid = None if buffer.valid is None else take_rows(buffer.valid, index)
        real_index = buffer.replace_fillers(index).ravel()
        self._add_vectors(buffer, real_index, None if valid is None else valid.ravel())
        self._add_images(buffer, real_index)
        if self._rewards.moments:
            rewards = take_rows(buffer.reward, index)
            (self._rewards.check_units if is_first_call else self._rewards.record_first_magnitude)(rewards)
            self._rewards.add(rewards, buffer.ended(index), valid)
            _store_float32(self.reward_factor, self._rewards.compute_factor())

    def has_unseen_outlier(self, buffer: Buffer) -> bool:
        """Return whether a reward stored since `update_from_buffer` is far out of scale, as a first one may be."""
        return self._rewards.is_outlier(buffer.unseen_peak_reward)

    def seed_from_policy(self, steps: int) -> None:
        """Treat the normalisers' present values as the statistics of `steps` earlier observations."""
        for name, moments in self._moments.items():
            moments.count[...] = steps
            assign(moments.mean, self._normalizers[name].mean)
            assign(moments.squares, steps / np.square(self._normalizers[name].scale.numpy(force=True), dtype=float))

    def get_arrays(self) -> dict[str, AnyArray]:
        """Return the state outside `state_dict`. `assign` to these arrays to restore it."""
        own = {"seen_time": self.seen_time, "returns": self._rewards.returns}
        return own | _flatten_moments(self._moments) | self.get_reward_arrays()

    def get_reward_arrays(self) -> dict[str, AnyArray]:
        """Return the entries of `get_arrays` that fix the units in which critics estimate."""
        is_automatic = "reward" in self._rewards.moments
        magnitudes = {
            "reward.first_magnitude": self._rewards.first_magnitude,
            "reward.max_magnitude": self._rewards.max_magnitude,
        }
        return _flatten_moments(self._rewards.moments) | (magnitudes if is_automatic else {})

    def normalize_observations(self, tensors: dict[str, Tensor]) -> tuple[Observation, Observation]:
        """Return the normalised observations and next observations of a raw draw, with its leading axes."""
        obs = self.preprocessor.forward(tensors)
        return obs, self.preprocessor.forward({name: tensors[f"next.{name}"] for name in obs})

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        """Return raw `rewards`, of any shape, in the units that the learner sees."""
        return self._rewards.apply_factor(rewards, self.reward_factor) * self.reward_scale

    def _add_vectors(self, buffer: Buffer, index: AnyArray, valid: AnyArray | None) -> None:
        xp, largest = get_namespace(index), None
        for name, moments in self._moments.items():
            batch = take_rows(buffer.frames[name], index)
            if xp is np and len(batch) >= MIN_ROWS_FOR_COLUMN_ORDER:
                batch = np.asfortranarray(batch)
            moments.add(batch, valid)
            if isinstance(moments, SparseMeanVariance):
                moments.count_inactive_values(batch, self._get_zero(name), valid)
            rms = moments.compute_rms().max()
            largest = rms if largest is None else xp.maximum(largest, rms)
        for name, moments in self._moments.items():
            if isinstance(moments, SparseMeanVariance):
                # Noise is judged against the largest feature, so that an observation in tiny units is still scaled.
                reference = xp.minimum(largest, self._declared_ranges[name]).clip(max=1)
                scale = moments.compute_robust_scale(reference, self._get_zero(name))
            else:
                scale = moments.compute_scale()
            _store_float32(self._normalizers[name].mean, moments.mean)
            _store_float32(self._normalizers[name].scale, scale)

    def _get_zero(self, name: str) -> AnyArray | float:
        """The value that a raw 0 has in the buffer."""
        origin = self.preprocessor.get_origin(name)
        return 0.0 if origin is None else -to_device(origin, self._storage)

    def _add_images(self, buffer: Buffer, index: AnyArray) -> None:
        for name, scaler in self.preprocessor.image_scalers.items():
            for start in range(0, len(index), IMAGES_PER_CHUNK):
                images = take_rows(buffer.frames[name], index[start : start + IMAGES_PER_CHUNK])
                extremes = _find_channel_extremes(images, self._leaves_by_name[name])
                scaler.extend_range(*to_device(extremes, scaler.scale.device).float())


def _store_float32(target: Tensor, values: AnyArray) -> None:
    """Convert on the source's device, since the target's may lack float64."""
    target.copy_(torch.as_tensor(values).float(), non_blocking=True)


def _find_channel_extremes(images: AnyArray, leaf: Leaf) -> AnyArray:
    """Return the minima and maxima, shaped `[2, channels]`. The batch is reduced first, which is fast in any layout."""
    xp, pixel_axes = get_namespace(images), tuple(axis for axis in range(len(leaf.shape)) if axis != leaf.channel_axis)
    return xp.stack([reduce(reduce(images, 0), pixel_axes) for reduce in (xp.amin, xp.amax)]).reshape(2, -1)


def _flatten_moments(moments: Mapping[str, RunningMeanVariance]) -> dict[str, AnyArray]:
    return {f"{name}.{key}": array for name, each in moments.items() for key, array in vars(each).items()}
