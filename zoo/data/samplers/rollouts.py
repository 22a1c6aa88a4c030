"""On-policy data: fixed-length rollouts or complete episodes, whole or in shuffled minibatches."""

import math
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.config.settings import OnPolicySettings
from zoo.data.batches import EXTRA, Arrays, Minibatch, Rollout, read_rollout
from zoo.data.samplers.base import Sampler, Workload
from zoo.data.statistics import Statistics
from zoo.envs.vector.base import Step, StepFormat
from zoo.utils.arrays import to_device, to_numpy
from zoo.utils.state import State, nested, section

# A longer episode is learned from in segments of this length.
MAX_EPISODE_STEPS = 10_000
# Batches of episodes are padded to this times a power of 4, since each length is compiled again.
MIN_PADDED_STEPS = 128
# For the workload, episodes are assumed to be long, since short ones give many lengths to compile.
ASSUMED_EPISODE_STEPS = 1000
# A smaller rollout of vectors costs less to encode twice than to index.
MIN_STEPS_FOR_BOOTSTRAP_INDEX = 8192
# Minibatches are gathered together up to this size: one that stays in a CPU's cache, or that saves a GPU launches.
MAX_CPU_GATHER_BYTES, MAX_GPU_GATHER_BYTES = 2**20, 2**26


class RolloutSampler[SettingsT: OnPolicySettings = OnPolicySettings](Sampler[SettingsT]):
    """Gives each `Rollout`, shaped `[rollout_steps, n_envs, ...]`, once.

    Under `MinibatchSettings` it gives shuffled `Minibatch`es of the rollout instead, for `epochs` passes. Override
    `prepare`, `split` and `make_batch` for minibatches of another form, such as sequences.
    """

    accepts_tensors = True
    _is_rollout_complete = False

    def __init__(self, settings: SettingsT, statistics: Statistics, step_format: StepFormat) -> None:
        super().__init__(settings, statistics, step_format)
        self._valid_positions: Tensor | None = None  # In the latest draw, flattened. None where it has no padding.
        is_large = settings.rollout_steps * settings.n_envs >= MIN_STEPS_FOR_BOOTSTRAP_INDEX
        has_images = any(leaf.kind == "image" for leaf in statistics.leaves)
        # On a GPU, each length of the index would be compiled again, to save little.
        self._indexes_bootstraps = self.device.type == "cpu" and (is_large or has_images)

    @classmethod
    def describe_workload(cls, settings: SettingsT) -> Workload:
        size = settings.rollout_steps * settings.n_envs
        if not (minibatches := settings.minibatches):
            update_steps = max(size, ASSUMED_EPISODE_STEPS) if settings.whole_episodes else size
            return Workload(settings.steps / update_steps, round_steps=size)
        epochs, batch_size = minibatches
        update_count = settings.steps * epochs / min(batch_size, size)
        return Workload(update_count, batch_size, samples_per_step=epochs, round_steps=size, prepare_size=size)

    def count_rows(self) -> int:
        return min(self.settings.rollout_steps, self.settings.steps)

    def observe(self, step: Step) -> None:
        self._is_rollout_complete = self.buffer.time % self.settings.rollout_steps == 0

    def has_new_data(self) -> bool:
        return self._is_rollout_complete

    def sample(self) -> Arrays:
        buffer, self._is_rollout_complete = self.buffer, False
        times = np.arange(buffer.time - self.settings.rollout_steps, buffer.time)
        rollout = read_rollout(buffer, buffer.index_rows(times), gather=self._get_frame_reader())
        if buffer.valid is not None and self.settings.minibatches:
            self._valid_positions = to_device(rollout["valid"], self.device).ravel().nonzero().ravel()
        return rollout | (_index_bootstraps(rollout) if self._indexes_bootstraps else {})

    def make_rollout(self, tensors: dict[str, Tensor]) -> Rollout:
        """Normalise the result of `sample`."""
        obs, next_obs = self.statistics.normalize_observations(tensors)
        reward = self.statistics.scale_rewards(tensors["reward"])
        flags = tensors["terminated"], tensors["ended"], tensors["valid"]
        bootstrap_index = tensors.get("bootstrap_index")
        return Rollout(obs, tensors["action"], reward, next_obs, *flags, section(EXTRA, tensors), bootstrap_index)

    def prepare(
        self, tensors: dict[str, Tensor], compute_extras: Callable[[Rollout], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return the normalised observations, the actions and the extras, each shaped `[time * n_envs, ...]`."""
        rollout = self.make_rollout(tensors)
        steps = {**rollout.obs, "action": rollout.action} | nested(EXTRA, rollout.extras | compute_extras(rollout))
        return {name: values.flatten(0, 1).contiguous() for name, values in steps.items()}

    def split(self, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        if not (minibatches := self.settings.minibatches):
            yield tensors
            return
        epochs, batch_size = minibatches
        size, positions = min(batch_size, self.settings.rollout_steps * self.settings.n_envs), self._valid_positions
        step_count = len(tensors["action"]) if positions is None else len(positions)
        if step_count == size == len(tensors["action"]):
            yield from repeat(tensors, epochs)
            return
        # The last minibatch wraps around, so that all have one shape and none has a single step.
        padded_count = math.ceil(step_count / size) * size
        batch_bytes = size * sum(values[0].nbytes for values in tensors.values())
        max_bytes = MAX_CPU_GATHER_BYTES if self.device.type == "cpu" else MAX_GPU_GATHER_BYTES
        gather_size = min(max(max_bytes // batch_bytes, 1) * size, padded_count)
        buffers = {name: values.new_empty(gather_size, *values.shape[1:]) for name, values in tensors.items()}
        for _ in range(epochs if step_count else 0):
            order = self._permute(step_count).repeat(math.ceil(padded_count / step_count))[:padded_count]
            for index in (order if positions is None else positions[order]).split(gather_size):
                gathered = [
                    torch.index_select(values, 0, index, out=buffers[name][: len(index)])
                    for name, values in tensors.items()
                ]
                for batch in zip(*(values.split(size) for values in gathered), strict=True):
                    yield dict(zip(tensors, batch, strict=True))

    def make_batch(self, tensors: dict[str, Tensor]) -> Any:
        if not self.settings.minibatches:
            return self.make_rollout(tensors)
        obs = {leaf.name: tensors[leaf.name] for leaf in self.statistics.leaves}
        return Minibatch(obs, tensors["action"], section(EXTRA, tensors))

    def _permute(self, count: int) -> Tensor:
        if not self.step_format.device:
            return to_device(self.rng.permutation(count), self.device)  # type: ignore[no-any-return]
        generator = torch.Generator(self.device).manual_seed(int(self.rng.integers(2**63)))
        return torch.randperm(count, generator=generator, device=self.device)


class EpisodeSampler(RolloutSampler):
    """Gives finished episodes, concatenated and padded to `[time, 1, ...]`, once they hold a rollout's steps."""

    def __init__(self, settings: OnPolicySettings, statistics: Statistics, step_format: StepFormat) -> None:
        self._max_steps = min(step_format.time_limit or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS)
        super().__init__(settings, statistics, step_format)
        self._start_times = np.zeros(settings.n_envs, np.int64)
        self._finished: list[list[int]] = []  # The environment index, start time and end time of each episode.
        self._finished_step_count = self._next_split_time = 0

    def count_rows(self) -> int:
        # One environment's episode may have begun before the last draw, while the others' have yet to end.
        rows = self.settings.rollout_steps + min(self.settings.n_envs, 2) * self._max_steps
        return min(rows, math.ceil(self.settings.steps / self.settings.n_envs)) * (1 + self.step_format.has_fillers)

    def observe(self, step: Step) -> None:
        now, start_times = self.buffer.time, self._start_times
        if step.valid is not None:
            start_times[~step.valid] = now
        if not step.may_end and now < self._next_split_time:
            return
        (rows,) = (step.ended | (now - start_times == self._max_steps)).nonzero()
        self._finished += [
            [row, start, now] for row, start in zip(rows.tolist(), start_times[rows].tolist(), strict=True)
        ]
        self._finished_step_count += int((now - start_times[rows]).sum())
        start_times[rows] = now
        self._next_split_time = int(start_times.min()) + self._max_steps

    def has_new_data(self) -> bool:
        return self._finished_step_count >= self.settings.rollout_steps * self.settings.n_envs

    def sample(self) -> Arrays:
        episodes = [self.buffer.index(np.arange(start, end), env_index) for env_index, start, end in self._finished]
        step_count, length = self._finished_step_count, MIN_PADDED_STEPS
        self._finished, self._finished_step_count, self._valid_positions = (
            [],
            0,
            torch.arange(step_count, device=self.device),
        )
        while length < step_count:
            length *= 4
        index = np.pad(np.concatenate(episodes), (0, length - step_count), mode="edge")[:, None]
        rollout = read_rollout(self.buffer, index, valid=np.arange(length)[:, None] < step_count)
        rollout["ended"][np.cumsum([*map(len, episodes)]) - 1] = True
        return rollout

    def state_dict(self) -> State:
        return super().state_dict() | {"starts": self._start_times.tolist(), "waiting": self._finished}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._start_times, self._finished = np.array(state["starts"], np.int64), state["waiting"]
        self._finished_step_count = sum(end - start for _, start, end in self._finished)


def _index_bootstraps(rollout: Arrays) -> Arrays:
    """Return `bootstrap_index`, padded to a few lengths since each is compiled again, unless it would save nothing."""
    is_needed = to_numpy(rollout["ended"] & ~rollout["terminated"] & rollout["valid"])
    is_needed[-1] = True
    index, length = np.flatnonzero(is_needed), 2 * is_needed.shape[1]
    while length < len(index):
        length *= 4
    return {"bootstrap_index": np.resize(index, length)} if length < is_needed.size else {}
