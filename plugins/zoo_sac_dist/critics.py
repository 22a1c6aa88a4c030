"""Ensembles of action values."""

import torch
from torch import Tensor, nn

from zoo.nn import Mlp
from zoo_sac_dist import SacDistSettings


class Critics(nn.Module):
    """An ensemble of Q(s, a), with `continuous` action dimensions as inputs and an output for each discrete choice.

    Either kind may be absent. The value of several discrete dimensions is the sum of one output for each.
    """

    mean_equalizer: Tensor

    def __init__(self, state_size: int, continuous: int, choices: tuple[int, ...], settings: SacDistSettings) -> None:
        super().__init__()
        self.continuous, self.choices = continuous, choices
        self.copies, self.subset = settings.critics, settings.critic_subset
        self.mlp = Mlp(state_size + continuous, settings.hidden, sum(choices) or 1, settings.activation, self.copies)
        if len(choices) > 1:
            # Only the sum is trained, so each critic would split it among the dimensions in its own way, and a
            # minimum over critics would be far too low. This gives each dimension the same mean, and keeps sums.
            means = torch.block_diag(*[torch.full((count, count), 1 / count) for count in choices])
            shared = means.diagonal().unsqueeze(1) / len(choices)
            self.register_buffer("mean_equalizer", torch.eye(len(means)) - means + shared, persistent=False)

    def forward(self, state: Tensor, action: Tensor | None = None, copy: int | None = None) -> Tensor:
        """Return `[copies, ..., outputs]`. `action` starts with the continuous dimensions."""
        if self.continuous and action is not None:
            state = torch.cat([state, action[..., : self.continuous]], -1)
        outputs = self.mlp.forward(state, copy)
        return outputs @ self.mean_equalizer if len(self.choices) > 1 else outputs

    def compute_expectation(self, outputs: Tensor, weights: Tensor | None) -> Tensor:
        """Return the value under `weights`, whose last columns are the choices' probabilities or a one-hot action."""
        if not self.choices or weights is None:
            return outputs.squeeze(-1)
        return (outputs * weights[..., -outputs.shape[-1] :]).sum(-1)

    def compute_subset_minimum(self, values: Tensor) -> Tensor:
        """Return the minimum of `values`, `[copies, ...]`, over a new random subset (REDQ: Chen et al. 2021)."""
        if self.subset < self.copies:
            values = values.index_select(0, torch.rand(self.copies, device=values.device).argsort()[: self.subset])
        return values.amin(0)


def compute_squared_errors(value: Tensor, target: Tensor, target_value: Tensor | None, clip: Tensor) -> Tensor:
    """Return `(value - target) ** 2`. With the target network's `target_value`, no gradient goes `clip` past that."""
    errors = (value - target).square()
    if target_value is None:
        return errors
    return torch.maximum(errors, (target_value + (value - target_value).clamp(-clip, clip) - target).square())
