"""Curiosity and RND exploration. Both take a state and an action, and train no other network."""

import torch
from torch import Tensor, nn

from zoo.nn import Mlp, masked_mean
from zoo.plugin import Adam
from zoo_sac_dist import SacDistSettings

RANDOM_FEATURES = 32


class Curiosity(nn.Module):
    """A forward model, whose error is a reward (Pathak et al. 2017)."""

    def __init__(self, state_size: int, action_size: int, settings: SacDistSettings, learning_rate: Tensor) -> None:
        super().__init__()
        self.model = Mlp(state_size + action_size, settings.hidden, state_size, settings.activation)
        self.optimizer = Adam(self.model, learning_rate)

    def learn(self, states: Tensor, action: Tensor, valid: Tensor) -> Tensor:
        """Take one optimiser step, and return half of each transition's squared error before it, `[time, batch]`."""
        errors = (self.model.forward(torch.cat([states[:-1], action], -1)) - states[1:]).square()
        self.optimizer.minimize(masked_mean(errors.mean(-1), valid))
        return 0.5 * errors.detach().sum(-1)


class RandomNetworkDistillation(nn.Module):
    """Measures novelty as a predictor's error in fitting a frozen random network (Burda et al. 2018)."""

    def __init__(self, state_size: int, action_size: int, settings: SacDistSettings) -> None:
        super().__init__()
        sizes = state_size + action_size, settings.hidden, RANDOM_FEATURES, settings.activation
        self.predictor = Mlp(*sizes)
        self.frozen = Mlp(*sizes, output_gain=1.0).requires_grad_(False)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        pair = torch.cat([state.expand(*action.shape[:-1], -1), action], -1)
        return (self.predictor.forward(pair) - self.frozen.forward(pair)).square().mean(-1)
