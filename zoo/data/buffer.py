"""The ring buffer behind every sampler."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat, takewhile
from typing import Any

import numpy as np

from zoo.envs.spaces import ACTION_MASK, Array, Leaf
from zoo.envs.vector.base import Step, StepFormat
from zoo.utils.arrays import AnyArray, get_namespace, make_zeros, take_rows, to_device, to_numpy
from zoo.utils.errors import ZooError
from zoo.utils.mapped_arrays import copy_rows
from zoo.utils.resources import get_memory_limit
from zoo.utils.state import nested, section

MAX_AGE = 255
MIN_EPISODES_FOR_ESTIMATE = 64
STEP_BYTES = 18  # The reward, the flags, the next slot, and the smallest action.

GatherFrames = Callable[[str, Array], Any]
"""Returns the frames of the named leaf at these slots, from a copy on another device."""


class Buffer:
    """A ring of the latest `rows` steps of each of `n_envs` environments. `index` maps a time to a position.

    `reward`, `terminated` and each array in `records` (`action`, `extra.NAME`) are shaped `[size, ...]`. Each raw frame
    is held once, in `frames`. A step's next frame is in the following row, except where an episode ended: final frames
    go to spare slots after the ring, and `next_slot` holds the position. Frame stacks are assembled as they are read.
    `time` counts the steps of each environment.

    Under next-step autoreset, `valid` is False at each filler step, which is never learned from. It is None otherwise.
    The arrays are NumPy's, unless `step_format` has a device.
    """

    watched_state = ()  # The side-effect check would otherwise copy every frame.

    def __init__(
        self,
        leaves: Sequence[Leaf],
        n_envs: int,
        rows: int,
        frame_stack: int = 1,
        step_format: StepFormat | None = None,
    ) -> None:
        self.leaves, self.n_envs, self.rows, self.frame_stack = leaves, n_envs, rows, frame_stack
        self.step_format = step_format = step_format or StepFormat()
        # The extra rows hold the newest frame, the frames that the oldest step's stack reaches, and the step that
        # replaces it if it is a filler.
        self._extra_rows = frame_stack + step_format.has_fillers
        self._ring_rows = rows + self._extra_rows
        self.size = self._ring_rows * n_envs
        self.time = 0
        self._first_time = 0  # Above 0 where a saved ring had dropped steps that this larger one could hold.
        self.unseen_peak_reward = 0.0
        """The largest absolute reward added since the statistics last read the buffer."""
        self._memory_limit = get_memory_limit()
        self._check_memory(episode_length=step_format.time_limit or math.inf)
        zeros, slot_count = partial(make_zeros, device=step_format.device), self._count_frame_slots()
        self.frames = {leaf.name: zeros((slot_count, *leaf.shape), leaf.stored_dtype) for leaf in leaves}
        self.reward = zeros((self.size,), np.float32)
        self.terminated = zeros((self.size,), np.bool_)
        self.valid = zeros((self.size,), np.bool_) if step_format.has_fillers else None
        self.next_slot = zeros((self.size,), np.int32)
        self.age = zeros((self.size,), np.uint8)  # Steps since the episode began; kept only for stacks.
        self.records: dict[str, AnyArray] = {}  # The action, and whatever else the algorithm kept with it.
        self._finals: deque[tuple[int, int]] = deque()  # The time and the slot of each final frame.
        self._env_indices = self.to_storage(np.arange(n_envs, dtype=np.int32))
        self._stack_offsets = self.to_storage(np.arange(frame_stack - 1, -1, -1))

    def __len__(self) -> int:
        return (self.time - self.oldest_time) * self.n_envs

    @property
    def oldest_time(self) -> int:
        """The time of the oldest step that is held. The newest is at `time - 1`."""
        return max(self._first_time, self.time - self.rows)

    def index(self, time: Array | int, env_index: Array | int) -> Array:
        """Return the positions of the steps at `time` of the environments `env_index`. The two broadcast."""
        return np.asarray(time % self._ring_rows * self.n_envs + env_index)

    def index_rows(self, times: Array) -> AnyArray:
        """Return the positions of every environment's steps at `times`, shaped `[len(times), n_envs]`."""
        return self.to_storage(self.index(times[:, None], 0)) + self._env_indices

    def to_storage(self, values: Array) -> AnyArray:
        """Return `values`, such as positions, as the kind of array that the buffer holds."""
        return to_device(values, self.step_format.device) if self.step_format.device else values

    def start(self, observations: Sequence[AnyArray]) -> None:
        """Set the frames that the next step is taken from."""
        current = self._slice_rows(self.time)
        for frames, observation in zip(self.frames.values(), observations, strict=True):
            frames[current] = observation

    def add(self, records: Mapping[str, AnyArray], step: Step, observations: Sequence[AnyArray]) -> None:
        """Store one step of every environment, and the `observations` that it led to. Arrays are `[n_envs, ...]`."""
        current, following = self._slice_rows(self.time), self._slice_rows(self.time + 1)
        for name, values in records.items():
            if name not in self.records:
                shape = (self.size, *values.shape[1:])
                self.records[name] = get_namespace(values).zeros(shape, dtype=values.dtype, device=values.device)
            self.records[name][current] = values
        self.reward[current], self.terminated[current] = step.reward, step.terminated
        self._note_rewards(step.reward)
        self.next_slot[current] = following.start if self.n_envs == 1 else self._env_indices + following.start
        for frames, observation in zip(self.frames.values(), observations, strict=True):
            frames[following] = observation
        if self.frame_stack > 1:
            self.age[following] = self.age[current].clip(max=MAX_AGE - 1) + 1
        self.time += 1
        if step.may_end:
            self._end_episodes(step.ended, step.final_observation)
        if self.valid is not None:
            # A filler counts as ended, so that nothing is read across it. Its next frame is never read.
            self.valid[current] = step.valid
            self.next_slot[current] = get_namespace(step.valid).where(step.valid, self.next_slot[current], self.size)
            self.age[following] *= step.valid

    def truncate_episodes(self, rows: Array) -> None:
        """End the open episodes where `rows`, shaped `[n_envs]`, is True, as a time limit would."""
        is_open = self.next_slot[self._slice_rows(self.time - 1)] < self.size
        current = self._slice_rows(self.time)
        self._end_episodes(rows & is_open, [frames[current].copy() for frames in self.frames.values()])

    def ended(self, index: AnyArray) -> AnyArray:
        """Return whether the step at each position is the last of its episode, or a filler."""
        return take_rows(self.next_slot, index) >= self.size

    def replace_fillers(self, index: AnyArray) -> AnyArray:
        """Return the positions `index`, with each filler's replaced by that of the real step before it."""
        if self.valid is None:
            return index
        return get_namespace(index).where(take_rows(self.valid, index), index, (index - self.n_envs) % self.size)

    def read_observations(self, index: AnyArray, gather: GatherFrames | None = None) -> dict[str, AnyArray]:
        """Return the raw, stacked observations from which these steps were taken, by leaf name."""
        return self._read_frames(index, self._get_stack_slots(index) if self.frame_stack > 1 else index, gather)

    def read_next_observations(self, index: AnyArray, gather: GatherFrames | None = None) -> dict[str, AnyArray]:
        """Return the observations that these steps led to: at an episode's end, its final one."""
        stack = newest = take_rows(self.next_slot, index)
        if self.frame_stack > 1:
            stack = get_namespace(index).concatenate([self._get_stack_slots(index)[..., 1:], newest[..., None]], -1)
        return self._read_frames(newest, stack, gather)

    def get_slots_written_since(self, time: int) -> Array:
        """Return the positions in `frames` that have changed since `time`."""
        times = np.arange(max(time, self.time + 1 - self._ring_rows), self.time + 1)
        finals = [slot for _, slot in takewhile(lambda final: final[0] >= time - 1, reversed(self._finals))]
        return np.concatenate([self.index(times[:, None], self._env_indices).ravel(), np.array(finals, np.int64)])

    def state_dict(self) -> dict[str, Array]:
        """Return views of the rows in use. Spare slots are counted down from -1, whatever the ring's size."""
        finals = np.array([(time, slot - self.size) for time, slot in self._finals], np.int64).reshape(-1, 2)
        return self._describe_state(self.next_slot, finals, slice(self.size, self.size + len(finals)))

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Load a saved ring of any size, keeping its newest steps."""
        if ("valid" in state) != self.step_format.has_fillers:
            raise ZooError("The environment's autoreset_mode has changed to or from NEXT_STEP since training began.")
        self.time, saved_rows = int(state["time"]), len(state["next_slot"]) // self.n_envs
        self._first_time = int(state.get("first_time", 0))
        if self.time >= saved_rows:
            self._first_time = max(self._first_time, self.time - saved_rows + self._extra_rows)
        self.unseen_peak_reward = float(state.get("unseen_peak_reward", 0))
        self._finals = deque((time, self.size + spare) for time, spare in state["finals"].tolist())
        self._grow(self.size + len(self._finals) + 1)  # The first resize copies, so it precedes the contents.
        for name, saved in section("records", state).items():
            self.records[name] = np.zeros((self.size, *saved.shape[1:]), saved.dtype)
        columns = self._get_columns() | nested("frames", self.frames) | nested("records", self.records)
        for target, source in self._map_saved_rows(saved_rows):
            for name, values in columns.items():
                copy_rows(values[target], state[name][source])
            following = (np.arange(target.start, target.stop) + self.n_envs) % self.size
            saved_slots = state["next_slot"][source]
            self.next_slot[target] = np.where(saved_slots >= 0, following, self.size - 1 - saved_slots)
        for name, frames in self.frames.items():
            copy_rows(frames[self.size : self.size + len(self._finals)], state[f"final_frames.{name}"])

    @property
    def _oldest_readable_time(self) -> int:
        return self.oldest_time - self.step_format.has_fillers

    def _get_columns(self) -> dict[str, AnyArray]:
        columns = {"reward": self.reward, "terminated": self.terminated, "age": self.age}
        return columns if self.valid is None else columns | {"valid": self.valid}

    def _describe_state(self, next_slot: Array, finals: Array, final_slots: Any) -> dict[str, Array]:
        used = min((self.time + 1) * self.n_envs, self.size)
        columns = self._get_columns() | nested("frames", self.frames) | nested("records", self.records)
        return {
            "time": np.array(self.time),
            "first_time": np.array(self._first_time),
            "unseen_peak_reward": np.array(self.unseen_peak_reward, np.float64),
            "finals": finals,
            "next_slot": np.where(next_slot[:used] < self.size, next_slot[:used], self.size - 1 - next_slot[:used]),
            **{name: to_numpy(values[:used]) for name, values in columns.items()},
            **{f"final_frames.{name}": to_numpy(frames[final_slots]) for name, frames in self.frames.items()},
        }

    def _count_frame_slots(self) -> int:
        return self.size

    def _note_rewards(self, rewards: Array) -> None:
        peak = abs(rewards.item() if self.n_envs == 1 else np.abs(rewards).max().item())
        self.unseen_peak_reward = max(self.unseen_peak_reward, peak)

    def _end_episodes(self, ended: AnyArray, final_observation: Sequence[AnyArray]) -> None:
        """Mark the latest step as the last of its episode where `ended`."""
        self._store_final_frames(self._slice_rows(self.time - 1), ended, final_observation)
        if self.frame_stack > 1:
            self.age[self._slice_rows(self.time)] *= ~ended

    def _store_final_frames(self, last: slice, ended: Array, final_observation: Sequence[Array]) -> None:
        (rows,) = ended.nonzero()
        self.next_slot[last][rows] = slots = self._allocate_final_slots(len(rows))
        for frames, final in zip(self.frames.values(), final_observation, strict=True):
            frames[slots] = final.take(rows, 0)

    def _map_saved_rows(self, saved_rows: int) -> Iterator[tuple[slice, slice]]:
        """Slices of this ring and of one with `saved_rows` rows that hold the same times, split where either wraps."""
        time = max(0, self.time + 1 - min(saved_rows, self._ring_rows))
        while time <= self.time:
            target, source = time % self._ring_rows, time % saved_rows
            count = min(self.time + 1 - time, self._ring_rows - target, saved_rows - source)
            yield self._slice_rows(time, count), slice(source * self.n_envs, (source + count) * self.n_envs)
            time += count

    def _slice_rows(self, time: int, count: int = 1) -> slice:
        start = time % self._ring_rows * self.n_envs
        return slice(start, start + count * self.n_envs)

    def _get_stack_slots(self, index: AnyArray) -> AnyArray:
        steps_back = get_namespace(index).minimum(self._stack_offsets, take_rows(self.age, index)[..., None])
        return (index[..., None] - steps_back * self.n_envs) % self.size

    def _read_frames(self, newest: AnyArray, stack: AnyArray, gather: GatherFrames | None) -> dict[str, AnyArray]:
        gather = gather or (lambda name, slots: take_rows(self.frames[name], slots))
        return {name: gather(name, newest if name == ACTION_MASK else stack) for name in self.frames}

    def _allocate_final_slots(self, count: int) -> Array:
        """Reuse the slots of steps that have left the ring, and add slots for the rest."""
        finals, oldest_time = self._finals, self._oldest_readable_time
        slots: list[int] = []
        used_slot_count = self.size + len(finals)
        while len(slots) < count and finals and finals[0][0] < oldest_time:
            slots.append(finals.popleft()[1])
        needed_slot_count = used_slot_count + count - len(slots)
        slots += range(used_slot_count, needed_slot_count)
        finals.extend(zip(repeat(self.time - 1), slots))
        if needed_slot_count > len(next(iter(self.frames.values()))):
            if len(finals) > MIN_EPISODES_FOR_ESTIMATE:
                self._check_memory(episode_length=len(self) / len(finals))
            self._grow(needed_slot_count + 64 + len(finals) // 8)
        return np.array(slots, np.int32)

    def _grow(self, slots: int) -> None:
        for frames in self.frames.values():
            # In place, since a copy would double a large replay. No view of these arrays is ever kept.
            frames.resize((slots, *frames.shape[1:]), refcheck=False)

    def _check_memory(self, episode_length: float) -> None:
        """Each episode adds its final frame. The length is the time limit at first, and later the measured mean."""
        if (needed := self._estimate_bytes(episode_length)) > self._memory_limit:
            raise ZooError(self._describe_shortage(needed, self._memory_limit))

    def _estimate_bytes(self, episode_length: float) -> float:
        frame_bytes = sum(leaf.size * leaf.stored_dtype.itemsize for leaf in self.leaves)
        return self.size * (STEP_BYTES + frame_bytes * (1 + 1 / episode_length))

    def _describe_shortage(self, needed_bytes: float, available_bytes: float) -> str:
        return (
            f"A buffer of {self.rows * self.n_envs:,} steps with their episodes' final observations needs "
            f"{needed_bytes / 2**30:,.1f} GiB, but {available_bytes / 2**30:,.1f} GiB is available. "
            "Lower buffer_size, or rollout_steps for an on-policy algorithm."
        )
