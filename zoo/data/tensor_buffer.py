"""The ring buffer for steps that are tensors. Adding and reading never wait for the device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from zoo.data.buffer import Buffer
from zoo.envs.spaces import Array
from zoo.utils.arrays import AnyArray, assign, to_numpy
from zoo.utils.errors import ZooError


class TensorBuffer(Buffer):
    """Every position has a spare slot of its own, since allocating one would need the flags on the host.

    That doubles the memory of frames. Its saved state is that of `Buffer`, so a run can resume on either.
    """

    def state_dict(self) -> dict[str, Array]:
        positions, times = self._find_final_steps(to_numpy(self.next_slot))
        next_slot = np.minimum(to_numpy(self.next_slot), self.size).astype(np.int32)
        next_slot[positions] += np.arange(len(positions), dtype=np.int32)
        finals = np.stack([times, np.arange(len(times))], 1)
        return self._describe_state(next_slot, finals, self.to_storage(positions + self.size))

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        host = Buffer(self.leaves, self.n_envs, self.rows, self.frame_stack, self.step_format._replace(device=None))
        host.load_state_dict(state)
        self.time, self._first_time = host.time, host._first_time
        self.records = {name: self.to_storage(values) for name, values in host.records.items()}
        for name, column in self._get_columns().items():
            assign(column, host._get_columns()[name])
        own_slots = np.arange(self.size) + self.size
        assign(self.next_slot, np.where(host.next_slot < self.size, host.next_slot, own_slots))
        positions, _ = self._find_final_steps(host.next_slot)
        for name, frames in host.frames.items():
            assign(self.frames[name][: self.size], frames[: self.size])
            self.frames[name][self.to_storage(own_slots[positions])] = self.to_storage(
                frames[host.next_slot[positions]]
            )

    def _count_frame_slots(self) -> int:
        return 2 * self.size

    def _note_rewards(self, rewards: AnyArray) -> None:
        """The statistics of tensors are updated before every round of updates, so they need no warning of outliers."""

    def _store_final_frames(self, last: slice, ended: AnyArray, final_observation: Sequence[AnyArray]) -> None:
        spare = slice(last.start + self.size, last.stop + self.size)
        for frames, final in zip(self.frames.values(), final_observation, strict=True):
            frames[spare] = final
        self.next_slot[last] = torch.where(ended, self._env_indices + spare.start, self.next_slot[last])

    def truncate_episodes(self, rows: Array) -> None:
        last = self._slice_rows(self.time - 1)
        # A row whose episode has ended keeps its final frames.
        finals = [frames[self.next_slot[last]] for frames in self.frames.values()]
        self._end_episodes(self.to_storage(rows), finals)

    def _find_final_steps(self, next_slot: Array) -> tuple[Array, Array]:
        """Return the position and the time of each step whose final frames can still be read, oldest first."""
        times = np.arange(max(self._oldest_readable_time, 0), self.time).repeat(self.n_envs)
        positions = self.index(times, np.arange(len(times)) % self.n_envs)
        is_final = next_slot[positions] >= self.size
        if self.valid is not None:
            is_final &= to_numpy(self.valid)[positions]
        return positions[is_final], times[is_final]

    def _check_memory(self, episode_length: float) -> None:
        device = self.step_format.device
        if device is None or device.type != "cuda":
            super()._check_memory(episode_length=1)
        elif (needed := self._estimate_bytes(1)) > (available := torch.cuda.mem_get_info(device)[1]):
            raise ZooError(self._describe_shortage(needed, available))
