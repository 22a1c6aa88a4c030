"""Critics: the networks that estimate returns."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.nn.encoders import Encoder, Observation
from zoo.nn.mlp import Mlp
from zoo.nn.task import Task


class StateValues(nn.Module):
    """A state-value network V(s), or an ensemble of them on one encoder.

    Args:
        task: The observation and action spaces.
        hidden: The widths of the hidden layers.
        activation: `relu`, `tanh`, `elu` or `silu`.
        copies: The ensemble size. With None there is one network, and outputs have no ensemble axis.
        embedding: The embedding size for integer observations; 0 is one-hot.
        encoder: An encoder to share. By default a new one is built.
        layer_norm: Whether hidden layers are standardised, as in `Mlp`.
    """

    def __init__(
        self,
        task: Task,
        hidden: Sequence[int],
        activation: str,
        copies: int | None = None,
        embedding: int = 0,
        encoder: Encoder | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder or task.encoder(embedding)
        self.mlp = Mlp(self.encoder.size, hidden, 1, activation, copies, output_gain=1.0, layer_norm=layer_norm)

    def forward(self, obs: Observation) -> Tensor:
        """Return V(s), shaped `[...]` or `[copies, ...]`, where `...` are the leading axes of `obs`."""
        return self.head(self.encoder.forward(obs))

    def head(self, features: Tensor) -> Tensor:
        """Return what `forward` does, from encoded `features` shaped `[..., encoder.size]`."""
        return self.mlp.forward(features).squeeze(-1)


class ActionValues(nn.Module):
    """An ensemble of action-value networks Q(s, a) for continuous actions, on one encoder.

    Args:
        task: The observation and action spaces.
        hidden: The widths of the hidden layers.
        activation: `relu`, `tanh`, `elu` or `silu`.
        copies: The ensemble size.
        outputs: The number of outputs of each network, such as quantiles.
        encoder: An encoder to share. By default a new one is built.
        layer_norm: Whether hidden layers are standardised, as in `Mlp`.
    """

    def __init__(
        self,
        task: Task,
        hidden: Sequence[int],
        activation: str,
        copies: int = 2,
        outputs: int = 1,
        encoder: Encoder | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder or task.encoder()
        self.mlp = Mlp(self.encoder.size + task.continuous, hidden, outputs, activation, copies, layer_norm=layer_norm)

    def forward(self, obs: Observation, action: Tensor, copy: int | None = None) -> Tensor:
        """Return Q(s, a), shaped `[copies, ...]`, or `[copies, ..., outputs]` if `outputs` exceeds 1.

        Args:
            obs: An observation with leading axes `...`.
            action: Normalised actions, `[..., task.continuous]`.
            copy: The index of a single network to evaluate. The result then has no ensemble axis.
        """
        return self.head(self.encoder.forward(obs), action, copy)

    def head(self, features: Tensor, action: Tensor, copy: int | None = None) -> Tensor:
        """Return what `forward` does, from encoded `features` shaped `[..., encoder.size]`."""
        return self.mlp.forward(torch.cat([features, action], -1), copy).squeeze(-1)
