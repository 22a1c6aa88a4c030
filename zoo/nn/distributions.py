"""Action distributions. They do not validate their arguments, so they are fast and traceable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a masked action adds 0 * FORBIDDEN = 0 to an entropy, not 0 * -inf.
FORBIDDEN = -1e9
"""The logit of a masked choice."""


class Distribution(Protocol):
    """The protocol of action distributions. In shapes, `...` stands for any leading batch axes.

    Continuous actions are in normalised units, where the bounds are -1 and 1. Discrete actions are indices from 0, one
    for each action dimension.
    """

    def mode(self) -> Tensor:
        """Return the deterministic action, `[..., action_size]`."""

    def sample(self) -> Tensor:
        """Return a random action, `[..., action_size]`, drawn with torch's global RNG."""

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the log-probability of `action`, summed over its dimensions: `[..., action_size]` to `[...]`."""

    def entropy(self) -> Tensor:
        """Return the entropy in nats, summed over the action dimensions, shaped `[...]`."""

    def describe(self) -> dict[str, Tensor]:
        """Return `mean` and `std` for continuous dimensions, and `probabilities` for discrete ones."""


@dataclass(slots=True)
class Gaussian:
    """A Gaussian with diagonal covariance.

    Args:
        mean: Shaped `[..., action_size]`.
        log_std: The log of the std, broadcastable to `mean`.
    """

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        """Return `mean`."""
        return self.mean

    def sample(self) -> Tensor:
        """Return a reparameterised sample, `[..., action_size]`. It is not clipped to the action bounds."""
        return torch.addcmul(self.mean, torch.randn_like(self.mean), self.log_std.exp())

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the log-density, `[...]`, of `action`, `[..., action_size]`."""
        z_score = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * z_score.square() - (self.log_std + HALF_LOG_TWO_PI)).sum(-1)

    def entropy(self) -> Tensor:
        """Return the differential entropy, `[...]`."""
        return (self.log_std + (0.5 + HALF_LOG_TWO_PI)).sum(-1).expand(self.mean.shape[:-1])

    def describe(self) -> dict[str, Tensor]:
        """Return `mean` and `std`, each `[..., action_size]`."""
        return {"mean": self.mean, "std": self.log_std.exp().expand_as(self.mean)}


@dataclass(slots=True)
class SquashedGaussian:
    """The tanh of a diagonal Gaussian, whose samples lie in [-1, 1].

    Args:
        mean: The mean before the tanh, `[..., action_size]`.
        log_std: The log of the std before the tanh, broadcastable to `mean`.
    """

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        """Return `tanh(mean)`."""
        return self.mean.tanh()

    def sample(self) -> Tensor:
        """Return a reparameterised sample, `[..., action_size]`."""
        return Gaussian(self.mean, self.log_std).sample().tanh()

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """Return a reparameterised sample, `[..., action_size]`, and its log-density, `[...]`.

        Unlike `log_prob`, the density stays exact where the tanh saturates.
        """
        noise = torch.randn_like(self.mean)
        unsquashed = torch.addcmul(self.mean, noise, self.log_std.exp())
        log_density = -0.5 * noise.square() - self.log_std - _compute_log_tanh_derivative(unsquashed)
        return unsquashed.tanh(), log_density.sum(-1) - HALF_LOG_TWO_PI * self.mean.shape[-1]

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the log-density, `[...]`, of `action`, `[..., action_size]`, clamped to 1e-6 inside its bounds."""
        unsquashed = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return Gaussian(self.mean, self.log_std).log_prob(unsquashed) - _compute_log_tanh_derivative(unsquashed).sum(-1)

    def entropy(self) -> Tensor:
        """Return a one-sample estimate of the entropy, `[...]`, which has no closed form."""
        return -self.sample_with_log_prob()[1]

    def describe(self) -> dict[str, Tensor]:
        """Return the mode as `mean`, and a first-order estimate of `std` after the tanh, each `[..., action_size]`."""
        return {"mean": self.mode(), "std": self.log_std.exp() * (1 - self.mode().square())}


def _compute_log_tanh_derivative(x: Tensor) -> Tensor:
    """Return log(1 - tanh(x)^2), avoiding the subtraction, which rounds to zero for large `x`."""
    return 2 * (math.log(2) - x - functional.softplus(-2 * x))


class Categorical:
    """Independent categorical distributions, one for each discrete action dimension.

    The attribute `logits` is padded to `[..., len(choices), max(choices)]`.

    Args:
        logits: The concatenated logits of all dimensions, `[..., sum(choices)]`.
        choices: The number of choices in each dimension.
        mask: 0 for a masked choice and nonzero for an allowed one, broadcastable to `logits`.
    """

    def __init__(self, logits: Tensor, choices: Sequence[int], mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = logits.masked_fill(mask == 0, FORBIDDEN)
        max_choices = max(choices)
        if min(choices) < max_choices:
            by_dimension = logits.split(list(choices), -1)
            padded = [functional.pad(x, (0, max_choices - x.shape[-1]), value=2 * FORBIDDEN) for x in by_dimension]
            logits = torch.cat(padded, -1)
        self.logits = logits.view(*logits.shape[:-1], len(choices), max_choices)

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of each choice, shaped `[..., len(choices), max(choices)]`."""
        return self.logits.log_softmax(-1)

    def mode(self) -> Tensor:
        """Return the index of each dimension's highest logit, as int64 `[..., len(choices)]`."""
        return self.logits.argmax(-1)

    def sample(self) -> Tensor:
        """Return a random index for each dimension, as int64 `[..., len(choices)]`."""
        # The Gumbel-max trick; the floor keeps a draw of exactly 0 from tying with masked actions.
        uniform = torch.rand_like(self.logits).clamp_min(1e-20)
        return (self.logits - (-uniform.log()).log()).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the joint log-probability, `[...]`, of the indices `action`, `[..., len(choices)]`."""
        # A comparison fuses with its neighbours when compiled; a gather's backward pass does not.
        one_hot = action.unsqueeze(-1) == torch.arange(self.logits.shape[-1], device=action.device)
        return (self.log_probs * one_hot).sum((-2, -1))

    def entropy(self) -> Tensor:
        """Return the joint entropy, `[...]`."""
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))

    def describe(self) -> dict[str, Tensor]:
        """Return `probabilities`, `[..., len(choices), max(choices)]`."""
        return {"probabilities": self.log_probs.exp()}


@dataclass(slots=True)
class EpsilonGreedy:
    """For each action dimension, the greedy choice, or with probability `epsilon` a uniform allowed choice.

    Args:
        values: A `Categorical` whose logits are the action values.
        epsilon: The exploration probability, a scalar.
    """

    values: Categorical
    epsilon: Tensor

    def mode(self) -> Tensor:
        """Return the greedy index for each dimension, as int64 `[..., len(choices)]`."""
        return self.values.mode()

    def sample(self) -> Tensor:
        """Return an epsilon-greedy index for each dimension, as int64 `[..., len(choices)]`."""
        values = self.values.logits
        is_exploring = torch.rand_like(values[..., :1]) < self.epsilon
        return torch.where(is_exploring & (values > FORBIDDEN), torch.rand_like(values), values).argmax(-1)

    def probabilities(self) -> Tensor:
        """Return the probability of each choice, `[..., len(choices), max(choices)]`."""
        values = self.values.logits
        uniform = torch.where(values > FORBIDDEN, 0, values).softmax(-1)
        return torch.lerp(functional.one_hot(self.mode(), values.shape[-1]).float(), uniform, self.epsilon)

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the joint log-probability, `[...]`, of the indices `action`, `[..., len(choices)]`."""
        return self.probabilities().gather(-1, action.unsqueeze(-1)).log().sum((-2, -1))

    def entropy(self) -> Tensor:
        """Return the joint entropy, `[...]`."""
        probabilities = self.probabilities()
        return -probabilities.xlogy(probabilities).sum((-2, -1))

    def describe(self) -> dict[str, Tensor]:
        """Return `probabilities`, `[..., len(choices), max(choices)]`."""
        return {"probabilities": self.probabilities()}


@dataclass(slots=True)
class Hybrid:
    """Independent distributions over an action's continuous and discrete dimensions.

    An action is float32 `[..., action_size]`: the continuous dimensions, then the discrete indices.

    Args:
        continuous: The distribution of the continuous dimensions.
        discrete: The distribution of the discrete dimensions.
    """

    continuous: Gaussian | SquashedGaussian
    discrete: Categorical

    def mode(self) -> Tensor:
        """Return the concatenated modes, `[..., action_size]`."""
        return torch.cat([self.continuous.mode(), self.discrete.mode().float()], -1)

    def sample(self) -> Tensor:
        """Return the concatenated samples, `[..., action_size]`."""
        return torch.cat([self.continuous.sample(), self.discrete.sample().float()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the sum of both log-probabilities, `[...]`, for `action`, `[..., action_size]`."""
        size = self.continuous.mean.shape[-1]
        return self.continuous.log_prob(action[..., :size]) + self.discrete.log_prob(action[..., size:].long())

    def entropy(self) -> Tensor:
        """Return the sum of both entropies, `[...]`."""
        return self.continuous.entropy() + self.discrete.entropy()

    def describe(self) -> dict[str, Tensor]:
        """Return `mean` and `std` for the continuous dimensions, and `probabilities` for the discrete ones."""
        return self.continuous.describe() | self.discrete.describe()
