"""One representation for discrete, continuous and hybrid actions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.nn import FORBIDDEN, Categorical, Distribution, Hybrid, Observation, SquashedGaussian, Task


class ActionCodec(nn.Module):
    """Encodes an action as a network input, `[..., size]`: its continuous dimensions, then its one-hot choices."""

    dimension: Tensor
    choice: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.continuous, self.columns = task.continuous, sum(task.choices)
        self.size = self.continuous + self.columns
        self._has_equal_choices = len(set(task.choices)) == 1
        dimensions = [dimension for dimension, count in enumerate(task.choices) for _ in range(count)]
        choices = [choice for count in task.choices for choice in range(count)]
        self.register_buffer("dimension", torch.tensor(dimensions, dtype=torch.long), persistent=False)
        self.register_buffer("choice", torch.tensor(choices, dtype=torch.long), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        if not self.columns:
            return action
        chosen = self.one_hot(action[..., self.continuous :])
        return torch.cat([action[..., : self.continuous], chosen], -1) if self.continuous else chosen

    def one_hot(self, indices: Tensor) -> Tensor:
        return (indices.index_select(-1, self.dimension) == self.choice).float()

    def flatten_probabilities(self, discrete: Categorical) -> Tensor:
        """Return the probability of each choice, `[..., columns]`, in the column order of `one_hot`."""
        padded = discrete.log_probs.exp()
        flat = padded.flatten(-2)
        return (
            flat if self._has_equal_choices else flat.index_select(-1, self.dimension * padded.shape[-1] + self.choice)
        )


@dataclass(slots=True)
class Branches:
    """A policy's independent distributions over the two kinds of action. A task may lack either."""

    continuous: SquashedGaussian | None
    discrete: Categorical | None

    def to_distribution(self) -> Distribution:
        hybrid = Hybrid(self.continuous, self.discrete) if self.continuous and self.discrete else None
        distribution = hybrid or self.continuous or self.discrete
        assert distribution is not None
        return distribution

    def add_noise(self, std: Tensor, probability: Tensor, task: Task, obs: Observation) -> Branches:
        """Return the exact distribution under noise: `std` before the tanh, and a uniform choice with `probability`."""
        continuous, discrete = self.continuous, self.discrete
        if continuous:
            continuous = SquashedGaussian(continuous.mean, torch.logaddexp(2 * continuous.log_std, 2 * std.log()) / 2)
        if discrete:
            uniform = make_uniform_categorical(task, obs, discrete.logits)
            mixed = torch.lerp(discrete.log_probs.exp(), uniform.log_probs.exp(), probability)
            discrete = _make_padded_categorical(mixed.log().clamp_min(FORBIDDEN))
        return Branches(continuous, discrete)


def make_uniform_categorical(task: Task, obs: Observation, like: Tensor) -> Categorical:
    """Return the uniform distribution over allowed choices, with the leading axes `like.shape[:-2]`."""
    return task.categorical(like.new_zeros(*like.shape[:-2], sum(task.choices), dtype=torch.float32), obs)


def make_greedy_categorical(values: Categorical) -> Categorical:
    return _make_padded_categorical(torch.where(values.logits == values.logits.amax(-1, keepdim=True), 0.0, FORBIDDEN))


def _make_padded_categorical(logits: Tensor) -> Categorical:
    dimension_count, max_choices = logits.shape[-2:]
    return Categorical(logits.flatten(-2), [max_choices] * dimension_count)
