"""DDPG's encoders: one for an agent among other agents, and one for images and grids."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from zoo.nn import Mlp, Task, compute_padding
from zoo.plugin import ZooError
from zoo_ddpg import DdpgSettings, is_grid

GRID_FEATURES = 64


class EgoEncoder(nn.Module):
    """Concatenates the first `ego_features` of each frame, unchanged, with an MLP's encoding of the other features."""

    def __init__(self, space: Space[Any], ego_features: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        assert space.shape is not None
        self.ego_features = ego_features
        others = math.prod(space.shape[:-1]) * (space.shape[-1] - ego_features)
        self.others = Mlp(others, hidden[:-1], hidden[-1], activation)

    def forward(self, x: Tensor) -> Tensor:
        ego, others = x[..., : self.ego_features].flatten(1), x[..., self.ego_features :].flatten(1)
        return torch.cat([ego, self.others.activation(self.others.forward(others))], 1)


class GridEncoder(nn.Sequential):
    """Two convolutions that stride along the height alone, as suits a long, narrow view such as a road."""

    def __init__(self, space: Space[Any]) -> None:
        assert space.shape is not None
        channels, (height, width) = math.prod(space.shape[:-2]), space.shape[-2:]
        layers: list[nn.Module] = [nn.Flatten(1, -3)]  # Stacked frames become channels.
        for filters, kernel in [(32, (4, 3)), (64, (3, 1))]:
            # A grid that is smaller than the kernel is padded up to it.
            row_padding = max(max(kernel[0] - height + 1, 0) // 2, compute_padding(height, kernel[0], stride=2))
            column_padding = max(kernel[1] - width + 1, 0) // 2
            layers += [nn.Conv2d(channels, filters, kernel, (2, 1), (row_padding, column_padding)), nn.ReLU()]
            height, width = (height + 2 * row_padding - kernel[0]) // 2 + 1, width + 2 * column_padding - kernel[1] + 1
            channels = filters
        super().__init__(*layers, nn.Flatten(), nn.Linear(channels * height * width, GRID_FEATURES), nn.ReLU())


def apply_encoder_settings(task: Task, settings: DdpgSettings) -> Task:
    """Return `task` with the encoder that `ego_features` and `share_encoder` select, if any."""
    if count := settings.ego_features:
        leaf = task.leaves[0]
        if task.observations.is_nested or leaf.kind != "real" or len(leaf.shape) != 1 or leaf.size <= count:
            raise ZooError(
                f"ego_features={count} needs a flat Box with more features than that, not {task.observations.space}. "
                "Lower it, or add --wrapper gymnasium.wrappers:FlattenObservation."
            )
        hidden, activation = settings.others_hidden, settings.activation
        return task.with_encoder(partial(EgoEncoder, ego_features=count, hidden=hidden, activation=activation))
    uses_convolutions = is_grid(task) and settings.share_encoder and task.custom_encoder is None
    return task.with_encoder(GridEncoder) if uses_convolutions else task
