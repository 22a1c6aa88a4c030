"""A GPU's copy of the images that a buffer holds in main memory."""

import torch
from torch import Tensor

from zoo.data.buffer import Buffer
from zoo.envs.spaces import Array


class DeviceFrames:
    """A copy of a buffer's frames. Each frame crosses to the device once, and not with every batch that holds it."""

    watched_state = ()  # The side-effect check would otherwise copy every frame.

    def __init__(self, buffer: Buffer, device: torch.device) -> None:
        self._buffer, self._device, self._time = buffer, device, 0
        self._frames = {name: torch.tensor(frames[:0], device=device) for name, frames in buffer.frames.items()}

    def update_from_buffer(self) -> None:
        slots = self._buffer.get_slots_written_since(self._time)
        index, self._time = self._to_device(slots), self._buffer.time
        for name, frames in self._buffer.frames.items():
            copy = self._frames[name].resize_(frames.shape)  # It keeps its contents as the buffer grows.
            copy[index] = self._to_device(frames.take(slots, 0))

    def gather(self, name: str, slots: Array) -> Tensor:
        return self._frames[name][self._to_device(slots).long()]

    def _to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
