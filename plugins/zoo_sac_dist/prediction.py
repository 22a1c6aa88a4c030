"""Auxiliary models of the environment. Their gradients train the encoder where they align with the critics'."""

import math

import torch
from torch import Tensor, nn

from zoo.distributed import Window
from zoo.nn import Gaussian, Mlp, Observation, Task, masked_mean
from zoo.plugin import Adam
from zoo_sac_dist import SacDistSettings
from zoo_sac_dist.state_encoder import StateEncoder

MIN_LOG_STD = math.log(0.1)


class Prediction(nn.Module):
    def __init__(self, task: Task, perception: StateEncoder, settings: SacDistSettings, learning_rate: Tensor) -> None:
        super().__init__()
        self.extra_data, self._uses_extra_data = perception.extra_data, settings.predict_extra_data
        # Pixels and indices are scaled to about the magnitude of standardised features.
        self._scales = {
            leaf.name: 1 / max(leaf.choices)
            if leaf.kind == "integer"
            else 1 / 255
            if leaf.kind == "image" and leaf.dtype == "uint8"
            else 1.0
            for leaf in task.observations.leaves
        }
        size, observed = perception.size, task.frame_stack * sum(leaf.size for leaf in task.observations.leaves)
        inputs = size + perception.codec.size + self.extra_data.size * self._uses_extra_data
        self.transition = Mlp(inputs, settings.hidden, 2 * size, settings.activation)
        self.reward = Mlp(size, settings.hidden, 1, settings.activation)
        self.observation = Mlp(size, settings.hidden, observed, settings.activation)
        self.optimizer = Adam([self.transition, self.reward, self.observation], learning_rate)

    def predict_next_state(self, states: Tensor, action: Tensor, obs: Observation) -> Gaussian:
        """Return the next state's distribution, with std in [0.1, 1]. `states` and `obs` have one extra time step."""
        extras = [each[:-1] for each in self.extra_data.read(obs)] if self._uses_extra_data else []
        mean, std_logit = self.transition.forward(torch.cat([states[:-1], action, *extras], -1)).chunk(2, -1)
        return Gaussian(mean, MIN_LOG_STD * std_logit.sigmoid())

    def compute_losses(
        self, steps: Window, action: Tensor, states: Tensor, target_states: Tensor, kl_weight: Tensor
    ) -> dict[str, Tensor]:
        predicted = self.predict_next_state(states, action, steps.obs)
        divergence = 0.5 * (predicted.mean.square() + (2 * predicted.log_std).exp() - 1) - predicted.log_std
        transition = -predicted.log_prob(target_states[1:]) + kl_weight * divergence.sum(-1)
        errors = {
            "transition_loss": transition / states.shape[-1],
            "reward_loss": (self.reward.forward(states[1:]).squeeze(-1) - steps.reward).square(),
            "observation_loss": (self.observation.forward(states[:-1]) - self._flatten_observation(steps.obs)[:-1])
            .square()
            .mean(-1),
        }
        return {name: masked_mean(values, steps.valid) for name, values in errors.items()}

    def _flatten_observation(self, obs: Observation) -> Tensor:
        obs = obs if self._uses_extra_data else self.extra_data.mask_observation(obs)
        return torch.cat(
            [obs[name].reshape(*obs[name].shape[:2], -1) * scale for name, scale in self._scales.items()], -1
        )


def sum_aligned_gradients(main: Tensor, others: list[Tensor]) -> Tensor:
    """Return `main` plus each of `others` whose cosine with it is positive (Du et al. 2018)."""
    return sum((other * (other.dot(main) > 0) for other in others), main)
