"""Moving consecutive steps of one environment from a rollout worker's buffer to a learner's."""

from typing import NamedTuple

import numpy as np

from zoo.data.buffer import Buffer
from zoo.data.samplers.windows import REPEATED
from zoo.envs.spaces import Array
from zoo.envs.vector.base import Step


class Segment(NamedTuple):
    """`ended` marks each episode's last step, and the segment's. `final_frames` has a row for each of those."""

    frames: list[Array]
    final_frames: list[Array]
    records: dict[str, Array]
    reward: Array
    terminated: Array
    ended: Array

    @property
    def nbytes(self) -> int:
        arrays = *self.frames, *self.final_frames, *self.records.values(), self.reward, self.terminated, self.ended
        return sum(array.nbytes for array in arrays)


def extract_segment(buffer: Buffer, env_index: int, start: int, overlap: int) -> Segment:
    """Copy one environment's steps from time `start`, after up to `overlap` earlier ones of the same episode."""
    first = start
    while first > max(start - overlap, buffer.oldest_time) and not buffer.ended(buffer.index(first - 1, env_index)):
        first -= 1
    times = np.arange(first, buffer.time)
    index = buffer.index(times, env_index)
    ended = buffer.ended(index) | (times == times[-1])
    final_slots = buffer.next_slot.take(index[ended])
    return Segment(
        [frames.take(index, 0) for frames in buffer.frames.values()],
        [frames.take(final_slots, 0) for frames in buffer.frames.values()],
        {name: values.take(index, 0) for name, values in buffer.records.items()} | {REPEATED: times < start},
        buffer.reward.take(index),
        buffer.terminated.take(index),
        ended,
    )


def store_segment(buffer: Buffer, segment: Segment) -> None:
    """Append to a buffer of one environment. A segment that stops within an episode ends as a time limit does."""
    final_index = 0
    for time, has_ended in enumerate(segment.ended.tolist()):
        row, final_row = slice(time, time + 1), slice(final_index, final_index + 1)
        frames, finals = [each[row] for each in segment.frames], [each[final_row] for each in segment.final_frames]
        step = Step(segment.reward[row], segment.terminated[row], segment.ended[row], finals, may_end=has_ended)
        buffer.start(frames)
        # The frames that this step led to are its final ones, or are set by the next `start`.
        buffer.add({name: values[row] for name, values in segment.records.items()}, step, frames)
        final_index += has_ended
