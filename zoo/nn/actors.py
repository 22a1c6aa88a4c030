"""Actors: the networks that select actions. The actor is the only network that a saved agent needs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.nn.distributions import Distribution, Gaussian, Hybrid, SquashedGaussian
from zoo.nn.encoders import Observation
from zoo.nn.mlp import Mlp
from zoo.nn.task import Task

LOG_STD_LIMITS = -20.0, 2.0
"""The minimum and maximum of a `log_std` that a network outputs."""


class Actor(nn.Module):
    """Base class of the networks that map an `Observation` to a `Distribution` over actions.

    Subclasses implement `forward(obs)`. A recurrent actor sets `memory_size` and implements `step` instead.
    """

    memory_size = 0
    """The size of the recurrent state; 0 for a feedforward actor."""

    def step(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        """Return the action distribution and the updated recurrent state. By default, call `forward`.

        Args:
            obs: One step's observation, each tensor shaped `[batch, ...]`.
            memory: The recurrent state, `[batch, memory_size]`. It is zero at the start of an episode.
        """
        return self.forward(obs), memory

    def remember(self, memory: Tensor, action: Tensor) -> Tensor:
        """Return the recurrent state for the next step. Override it to include the action; by default, it is `memory`.

        Args:
            memory: The recurrent state that `step` returned, `[batch, memory_size]`.
            action: The selected action, `[batch, action_size]`.
        """
        return memory


class StochasticActor(Actor):
    """An actor for any action space: a `Gaussian`, a `Categorical` or a `Hybrid` of the two.

    The Gaussian's `log_std` is a parameter, independent of the observation.

    Args:
        task: The observation and action spaces.
        hidden: The widths of the hidden layers.
        activation: `relu`, `tanh`, `elu` or `silu`.
        initial_std: The initial std of continuous actions, in normalised units.
        embedding: The embedding size for integer observations; 0 is one-hot.
    """

    def __init__(
        self, task: Task, hidden: Sequence[int], activation: str, initial_std: float = 1.0, embedding: int = 0
    ) -> None:
        super().__init__()
        self.task = task
        self.encoder = task.encoder(embedding)
        self.mlp = Mlp(self.encoder.size, hidden, task.continuous + sum(task.choices), activation, output_gain=0.01)
        if task.continuous:
            self.log_std = nn.Parameter(torch.full((task.continuous,), math.log(initial_std)))

    def forward(self, obs: Observation) -> Distribution:
        """Return the action distribution, with the leading axes of `obs`."""
        return self.head(self.encoder.forward(obs), obs)

    def head(self, features: Tensor, obs: Observation) -> Distribution:
        """Return the action distribution for encoded features, so that a critic can share the encoder's output.

        Args:
            features: The output of `encoder`, `[..., encoder.size]`.
            obs: The observation, which is read only for its action mask.
        """
        outputs, size = self.mlp.forward(features), self.task.continuous
        if not self.task.choices:
            return Gaussian(outputs, self.log_std)
        if not size:
            return self.task.categorical(outputs, obs)
        return Hybrid(Gaussian(outputs[..., :size], self.log_std), self.task.categorical(outputs[..., size:], obs))


class SquashedActor(Actor):
    """An actor for bounded continuous actions: a `SquashedGaussian` whose mean and std depend on the observation.

    Args:
        task: The observation and action spaces.
        hidden: The widths of the hidden layers.
        activation: `relu`, `tanh`, `elu` or `silu`.
        layer_norm: Whether hidden layers are standardised, as in `Mlp`.
    """

    def __init__(self, task: Task, hidden: Sequence[int], activation: str, layer_norm: bool = False) -> None:
        super().__init__()
        self.encoder = task.encoder()
        self.mlp = Mlp(self.encoder.size, hidden, 2 * task.continuous, activation, layer_norm=layer_norm)

    def forward(self, obs: Observation) -> SquashedGaussian:
        """Return a distribution over `[..., task.continuous]`, with `log_std` clamped to `LOG_STD_LIMITS`."""
        mean, log_std = self.mlp.forward(self.encoder.forward(obs)).chunk(2, -1)
        return SquashedGaussian(mean, log_std.clamp(*LOG_STD_LIMITS))


class DeterministicActor(Actor):
    """An actor that outputs one bounded continuous action for each observation.

    Args:
        task: The observation and action spaces.
        hidden: The widths of the hidden layers.
        activation: `relu`, `tanh`, `elu` or `silu`.
        noise_std: The std of the Gaussian noise that sampling adds: one value, or one for each action dimension.
        layer_norm: Whether hidden layers are standardised, as in `Mlp`.
    """

    log_std: Tensor

    def __init__(
        self,
        task: Task,
        hidden: Sequence[int],
        activation: str,
        noise_std: float | Sequence[float],
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = task.encoder()
        self.mlp = Mlp(self.encoder.size, hidden, task.continuous, activation, layer_norm=layer_norm)
        self.register_buffer("log_std", torch.tensor(noise_std).log(), persistent=False)

    def forward(self, obs: Observation) -> Gaussian:
        """Return a `Gaussian` with std `noise_std`, whose `mean` is the action, `[..., task.continuous]`."""
        return Gaussian(self.head(self.encoder.forward(obs)), self.log_std)

    def head(self, features: Tensor) -> Tensor:
        """Map encoded `features`, `[..., encoder.size]`, to an action in [-1, 1], `[..., task.continuous]`."""
        return self.mlp.forward(features).tanh()
