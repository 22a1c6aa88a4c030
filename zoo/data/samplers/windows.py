"""Sequence replay: each sample is a step to learn from, with some of the steps before and after it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from zoo.config.settings import SequenceSettings
from zoo.data.batches import EXTRA, Arrays
from zoo.data.buffer import Buffer
from zoo.data.samplers.replay import ReplaySampler
from zoo.data.statistics import Statistics
from zoo.envs.spaces import Array
from zoo.envs.vector.base import StepFormat
from zoo.nn.encoders import Observation
from zoo.utils.state import State, section

MEMORY = "memory"
"""The extra under which `explore` records the memory that it was given."""
REPEATED = "repeated"
"""The record that marks a step which the buffer holds twice. The copy is context only, and is never drawn."""
# Without replay, this many batches are shuffled together.
SHUFFLED_BATCHES = 4


class Window(NamedTuple):
    """`burn_in` steps, then the step to learn from and up to `n_step - 1` more, shaped `[time, batch, ...]`.

    `obs` has one more row, for what the last step led to. A window never leaves its episode: `valid` is
    False for the padding at either end, which repeats the nearest real step. `memory` is shaped
    `[batch, size]`, and is the recurrent state at the first real step.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    memory: Tensor
    extras: dict[str, Tensor]

    def after(self, steps: int) -> Window:
        """Return the window without its first `steps` steps. `memory` stays that of the original first step."""
        if not steps:
            return self
        obs, extras = ({name: values[steps:] for name, values in each.items()} for each in (self.obs, self.extras))
        action, reward, terminated, valid = (values[steps:] for values in self[1:5])
        return Window(obs, action, reward, terminated, valid, self.memory, extras)


class WindowSampler(ReplaySampler[SequenceSettings]):
    """Gives a `Window` of `batch_size` sequences: drawn by `replay_recency`, or with `replay=false` each step once."""

    def __init__(self, settings: SequenceSettings, statistics: Statistics, step_format: StepFormat) -> None:
        super().__init__(settings, statistics, step_format)
        self.uses_replay, self._first_unused = settings.replay, 0
        self._shuffled_batches: list[Array] = []

    def has_new_data(self) -> bool:
        """Shuffle the steps whose windows are complete, once there are enough for several batches."""
        buffer, size = self.buffer, self.settings.batch_size
        count = size * min(SHUFFLED_BATCHES, max(1, buffer.rows * buffer.n_envs // (2 * size)))
        start = max(self._first_unused, buffer.oldest_time * buffer.n_envs)
        stop = (buffer.time + 1 - self.settings.n_step) * buffer.n_envs
        if not self._shuffled_batches and stop - start >= count:
            steps = np.arange(start, stop)
            if len(steps := steps[~self._is_excluded(steps)][:count]) == count:
                self._first_unused = int(steps[-1]) + 1
                self._shuffled_batches = list(self.rng.permutation(steps).reshape(-1, size))
        return bool(self._shuffled_batches)

    def sample_indices(self) -> Array:
        if not self.uses_replay:
            return self._shuffled_batches.pop(0) % self.buffer.size
        steps = self._draw_steps(self.settings.batch_size)
        while (excluded := self._is_excluded(steps)).any():
            steps[excluded] = self._draw_steps(int(excluded.sum()))
        return steps % self.buffer.size

    def read(self, indices: Array) -> Arrays:
        """Return the raw windows around the steps at these buffer indices."""
        oldest = self.buffer.oldest_time * self.buffer.n_envs
        steps = oldest + (indices - oldest) % self.buffer.size
        return read_windows(self.buffer, steps, self.settings.burn_in_steps, self.settings.n_step)

    def make_batch(self, tensors: dict[str, Tensor]) -> Window:
        extras = section(EXTRA, tensors)
        memory = extras.pop(MEMORY, tensors["reward"].new_zeros(tensors["reward"].shape[1], 0))
        obs, reward = self.statistics.preprocessor.forward(tensors), self.statistics.scale_rewards(tensors["reward"])
        return Window(obs, tensors["action"], reward, tensors["terminated"], tensors["valid"], memory, extras)

    def state_dict(self) -> State:
        return super().state_dict() | {"first_unused": self._first_unused}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._first_unused = state["first_unused"]

    def _draw_steps(self, count: int) -> Array:
        """Uniform draws are integers, since a resumed run must continue the random stream that it stored."""
        offsets = (
            self._draw_offsets(count)
            if self.settings.replay_recency
            else self.rng.integers(len(self.buffer), size=count)
        )
        return self.buffer.oldest_time * self.buffer.n_envs + offsets

    def _is_excluded(self, steps: Array) -> Array:
        """Return whether each step is a copy or a filler."""
        marks, valid, index = self.buffer.records.get(REPEATED), self.buffer.valid, steps % self.buffer.size
        is_excluded = np.zeros(len(steps), np.bool_) if marks is None else marks.take(index)
        return is_excluded if valid is None else is_excluded | ~valid.take(index)


def read_windows(buffer: Buffer, steps: Array, burn_in: int, n_step: int) -> Arrays:
    """Read the raw windows around `steps`, which are numbered `time * n_envs + env_index` from the run's start."""
    time, env_index = np.divmod(steps, buffer.n_envs)
    times = time + np.arange(-burn_in, n_step)[:, None]
    first = last = time
    if len(times) > 1:
        continues = (
            ~buffer.ended(buffer.index(times, env_index)) & (times >= buffer.oldest_time) & (times + 1 < buffer.time)
        )
        first = time - np.logical_and.accumulate(continues[:burn_in][::-1]).sum(0)
        last = time + np.logical_and.accumulate(continues[burn_in:-1]).sum(0)
    index = buffer.index(np.clip(times, first, last), env_index)
    next_frames = buffer.read_next_observations(index[burn_in:])
    frames_by_name = buffer.read_observations(index[: burn_in + 1])
    return {
        **{name: np.concatenate([frames, next_frames[name]]) for name, frames in frames_by_name.items()},
        "reward": buffer.reward.take(index),
        "terminated": buffer.terminated.take(index),
        "valid": (times >= first) & (times <= last),
        **{
            name: values.take(index[0] if name == f"{EXTRA}.{MEMORY}" else index, 0)
            for name, values in buffer.records.items()
            if name == "action" or name.startswith(EXTRA)
        },
    }
