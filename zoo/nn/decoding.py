"""Conversion of a normalised action to the arrays that the environment takes."""

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn

from zoo.envs.spaces import Leaf
from zoo.nn.task import Task


class _LeafDecoder(nn.Module):
    """Converts the action's `columns` (None for all) to the dtype and shape of one leaf of the action space."""

    def __init__(self, leaf: Leaf, columns: slice | None, **constants: ArrayLike) -> None:
        super().__init__()
        self.columns, self.shape = columns, leaf.shape
        self.dtype = torch.from_numpy(np.zeros(0, leaf.space.dtype)).dtype
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(np.ravel(values)), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        values = self.convert(action if self.columns is None else action[:, self.columns])
        values = values if values.dtype == self.dtype else values.to(self.dtype)
        return values if len(self.shape) == 1 else values.reshape(-1, *self.shape)

    def convert(self, values: Tensor) -> Tensor:
        raise NotImplementedError


class _ChoiceDecoder(_LeafDecoder):
    start: Tensor

    def __init__(self, leaf: Leaf, columns: slice | None) -> None:
        super().__init__(leaf, columns, start=leaf.start)
        self.has_offset = bool(leaf.start.any())

    def convert(self, values: Tensor) -> Tensor:
        return values.long() + self.start if self.has_offset else values


class BoxDecoder(_LeafDecoder):
    """Rescales each dimension from [-1, 1] to its bounds. An unbounded dimension keeps its value."""

    centre: Tensor
    half_range: Tensor

    def __init__(self, leaf: Leaf, columns: slice | None) -> None:
        assert isinstance(leaf.space, spaces.Box)
        low, high = leaf.space.low.astype(np.float64), leaf.space.high.astype(np.float64)
        finite_low, finite_high = np.where(leaf.bounded, low, -1), np.where(leaf.bounded, high, 1)
        centre, half_range = np.float32((finite_high + finite_low) / 2), np.float32((finite_high - finite_low) / 2)
        if leaf.space.dtype == np.float32:  # float32 can't hold the exact bounds of a float64 or an integer space.
            low, high = leaf.space.low, leaf.space.high
        super().__init__(leaf, columns, centre=centre, half_range=half_range, low=low, high=high)

    def convert(self, values: Tensor) -> Tensor:
        centre, half_range, low, high = self._buffers.values()
        assert centre is not None and half_range is not None and low is not None
        scaled = torch.addcmul(centre, values, half_range)
        if self.dtype != torch.float32:
            scaled = scaled.double() if self.dtype.is_floating_point else scaled.double().round()
        return scaled.clamp(low, high)


class ActionDecoder(nn.Module):
    """Maps `[batch, action_size]` to one tensor for each leaf of the action space, with its dtype, shape and bounds."""

    is_pinned_to_cpu = False

    def __init__(self, task: Task) -> None:
        super().__init__()
        next_column = {False: 0, True: task.continuous}
        self._decoders: list[_LeafDecoder] = []
        for leaf in task.actions.leaves:
            start = next_column[leaf.is_choice]
            next_column[leaf.is_choice] += leaf.size
            columns = slice(start, start + leaf.size) if len(task.actions.leaves) > 1 else None
            self._decoders.append((_ChoiceDecoder if leaf.is_choice else BoxDecoder)(leaf, columns))
        self.leaves = nn.ModuleList(self._decoders)

    def forward(self, action: Tensor) -> list[Tensor]:
        action = action.cpu() if self.is_pinned_to_cpu else action
        return [decoder.forward(action) for decoder in self._decoders]

    def rescale(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the `mean` and `std` of the continuous dimensions, `[..., continuous]`, to environment units."""
        boxes = [decoder for decoder in self._decoders if isinstance(decoder, BoxDecoder)]
        half_range = torch.cat([box.half_range for box in boxes])
        return torch.cat([box.centre for box in boxes]) + mean * half_range, std * half_range
