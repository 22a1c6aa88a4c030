"""Conversion of raw observations to network inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from zoo.envs.spaces import Array, Leaf
from zoo.nn.encoders import Observation
from zoo.nn.images import ImageScaler
from zoo.nn.task import Task


class Normalizer(nn.Module):
    """Standardises one real-valued leaf, with statistics that training updates.

    With `has_origin`, `mean` is relative to `origin`, which `Preprocessor.center` has already subtracted.
    """

    mean: Tensor
    scale: Tensor
    origin: Tensor | None

    def __init__(self, leaf: Leaf, clip: float, has_origin: bool = False) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("mean", torch.zeros(leaf.shape))
        self.register_buffer("scale", torch.ones(leaf.shape))
        self.register_buffer("origin", torch.zeros(leaf.shape) if has_origin else None)

    def forward(self, x: Tensor) -> Tensor:
        mean, scale = self._buffers["mean"], self._buffers["scale"]
        assert mean is not None and scale is not None
        return ((x.float() - mean) * scale).clamp(-self.clip, self.clip)


class _ToFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class _ToIndex(nn.Module):
    start: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.register_buffer("start", torch.tensor(np.array(leaf.start)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.long() - self.start


class Preprocessor(nn.Module):
    """Preprocesses each leaf. It accepts any leading axes, so one module serves single steps, stacks and batches.

    `is_robust` is the setting `observation_scaling=robust`.
    """

    def __init__(self, task: Task, normalize: bool, clip: float, is_robust: bool = False) -> None:
        super().__init__()
        self.is_robust = is_robust
        self._steps = {leaf.name: _make_step(leaf, normalize, clip, is_robust) for leaf in task.leaves}
        self._steps |= task.image_scalers
        self.steps = nn.ModuleList(self._steps.values())
        self._float64_names = [leaf.name for leaf in task.leaves if leaf.dtype == np.float64]

    @property
    def normalizers(self) -> dict[str, Normalizer]:
        return {name: step for name, step in self._steps.items() if isinstance(step, Normalizer)}

    @property
    def image_scalers(self) -> dict[str, ImageScaler]:
        return {name: step for name, step in self._steps.items() if isinstance(step, ImageScaler)}

    def get_origin(self, name: str) -> Tensor | None:
        return self._steps[name]._buffers.get("origin")

    def set_origins(self, batches: Sequence[Array]) -> None:
        """Set the origin of each leaf that has one to the first row of its batch."""
        for name, batch in zip(self._steps, batches, strict=True):
            if (origin := self.get_origin(name)) is not None:
                origin.copy_(torch.tensor(batch[0]).float())

    def center(self, raw: Observation) -> Observation:
        """Convert float64 leaves to float32 offsets from their origin, which preserve small changes in large values.

        Frame stacks, the buffer and `forward` all take these offsets.
        """
        centered = dict(raw)
        for name in self._float64_names:
            origin, values = self.get_origin(name), raw[name]
            centered[name] = (values if origin is None else values - origin.to(values.device)).float()
        return centered

    def forward(self, raw: Observation) -> Observation:
        return {name: step.forward(raw[name]) for name, step in self._steps.items()}


def _make_step(leaf: Leaf, normalize: bool, clip: float, is_robust: bool) -> nn.Module:
    if leaf.kind == "image":
        return nn.Identity()
    if leaf.kind == "integer":
        return _ToIndex(leaf)
    if normalize and leaf.kind == "real":
        return Normalizer(leaf, clip, has_origin=is_robust and leaf.dtype == np.float64)
    return _ToFloat()
