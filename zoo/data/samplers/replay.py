"""Replay of n-step transitions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from zoo.config.settings import OffPolicySettings
from zoo.data.batches import Transitions, read_transitions
from zoo.data.samplers.base import Sampler, Workload
from zoo.envs.spaces import Array
from zoo.utils.arrays import AnyArray, get_namespace, take_rows

# At most half of the steps are fillers. The few that remain are replaced by the step before them as they are read.
FILLER_REDRAWS = 3


class ReplaySampler[SettingsT: OffPolicySettings = OffPolicySettings](Sampler[SettingsT]):
    """Gives `Transitions` shaped `[batch_size, ...]`, drawn by `replay_recency`. `sample_indices` makes the draw."""

    uses_replay = True
    accepts_tensors = True

    @classmethod
    def describe_workload(cls, settings: SettingsT) -> Workload:
        return Workload(
            update_count=max(0, settings.steps - settings.warmup_steps) * settings.updates_per_step,
            batch_size=settings.batch_size,
            samples_per_step=settings.updates_per_step * settings.batch_size,
            warmup_steps=settings.warmup_steps,
            round_steps=settings.update_every * settings.n_envs,
        )

    def count_rows(self) -> int:
        rows = math.ceil(min(self.settings.buffer_size, self.settings.steps) / self.settings.n_envs)
        return max(rows, 1 + self.step_format.has_fillers)  # One row may hold only fillers.

    def sample_indices(self) -> AnyArray:
        """Return `[batch_size]` buffer indices, counted from the oldest step so that the capacity doesn't matter."""
        indices, valid = self._draw_indices(), self.buffer.valid
        for _ in range(0 if valid is None else FILLER_REDRAWS):
            indices = get_namespace(indices).where(take_rows(valid, indices), indices, self._draw_indices())
        return indices

    def sample(self) -> Mapping[str, Array | Tensor]:
        return self.read(self.sample_indices())

    def read(self, indices: Array) -> Mapping[str, Array | Tensor]:
        """Return the raw transitions at these buffer indices: `action`, `reward`, `discount`, and each observation
        leaf under its name and under `next.` plus its name."""
        indices, gather = self.buffer.to_storage(indices), self._get_frame_reader()
        return read_transitions(self.buffer, indices, self.settings.gamma, self.settings.n_step, gather)

    def make_batch(self, tensors: dict[str, Tensor]) -> Any:
        obs, next_obs = self.statistics.normalize_observations(tensors)
        reward = self.statistics.scale_rewards(tensors["reward"])
        return Transitions(obs, tensors["action"], reward, next_obs, tensors["discount"])

    def _draw_offsets(self, count: int) -> Array:
        """Return `[count]` offsets from the oldest step, with a density proportional to `offset ** replay_recency`."""
        quantiles = self.rng.random(count) ** (1 / (1 + self.settings.replay_recency))
        return np.minimum((quantiles * len(self.buffer)).astype(np.int64), len(self.buffer) - 1)

    def _draw_indices(self) -> AnyArray:
        buffer, offsets = self.buffer, self._draw_offsets(self.settings.batch_size)
        oldest = buffer.oldest_time * buffer.n_envs
        return buffer.to_storage((offsets + oldest) % buffer.size if oldest else offsets)
