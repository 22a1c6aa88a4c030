"""PPO: "Proximal Policy Optimization Algorithms" (Schulman et al. 2017), with GAE (Schulman et al. 2016)."""

import torch
from torch import Tensor

from zoo.nn import (
    Distribution,
    Mlp,
    Observation,
    StochasticActor,
    Task,
    generalized_advantages,
    masked_mean,
    standardize,
)
from zoo.plugin import Adam, Learner, Minibatch, Rollout, make_policy_gradient_optimizers
from zoo_ppo import PpoSettings


class Ppo(Learner[PpoSettings]):
    actor: StochasticActor

    def __init__(self, task: Task, settings: PpoSettings) -> None:
        super().__init__(task, settings)
        self.critic_encoder = self.actor.encoder if settings.share_encoder else task.encoder()
        self.critic = Mlp(self.critic_encoder.size, settings.hidden, 1, settings.activation, output_gain=1.0)
        critic = [self.critic] if settings.share_encoder else [self.critic_encoder, self.critic]
        self.actor_optimizer, self.critic_optimizer = make_policy_gradient_optimizers(self.actor, critic, self.scalars)

    @staticmethod
    def build_actor(task: Task, settings: PpoSettings) -> StochasticActor:
        return StochasticActor(task, settings.hidden, settings.activation, settings.initial_std)

    def compute_policy_and_value(self, obs: Observation) -> tuple[Distribution, Tensor]:
        features = self.actor.encoder(obs)
        value = self.critic(features if self.settings.share_encoder else self.critic_encoder(obs))
        return self.actor.head(features, obs), value.squeeze(-1)

    def prepare(self, rollout: Rollout) -> dict[str, Tensor]:
        # Computed here and not while acting, so that ratios start at 1 under the newest normalisation.
        policy, value = self.compute_policy_and_value(rollout.obs)
        next_value = rollout.compute_next_values(lambda obs: self.critic(self.critic_encoder(obs)).squeeze(-1), value)
        gamma, gae_lambda = self.scalars.gamma, self.scalars.gae_lambda
        advantage = generalized_advantages(
            rollout.reward, value, next_value, rollout.terminated, rollout.ended, gamma, gae_lambda
        )
        advantage_rms = masked_mean(advantage.square(), rollout.valid).sqrt()
        # Standardising magnifies small advantages, which are mostly noise, so the penalty grows by the same factor.
        kl_weight = self.scalars.kl_penalty / (advantage_rms + 1e-8)
        return {
            "kl_weight": kl_weight.expand_as(advantage).contiguous(),
            "log_prob": policy.log_prob(rollout.action),
            "advantage": standardize(advantage, rollout.valid),
            "return": advantage + value,
        }

    def update(self, batch: Minibatch) -> dict[str, Tensor]:
        policy, value = self.compute_policy_and_value(batch.obs)
        log_ratio = policy.log_prob(batch.action) - batch.extras["log_prob"]
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.scalars.clip, 1 + self.scalars.clip)
        advantage = batch.extras["advantage"]
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        kl_loss = (batch.extras["kl_weight"] * 0.5 * log_ratio.square()).mean()
        value_loss = (value - batch.extras["return"]).square().mean()
        entropy = policy.entropy().mean()

        loss = policy_loss + kl_loss - self.scalars.entropy_bonus * entropy + self.scalars.value_weight * value_loss
        Adam.minimize_together([self.actor_optimizer, self.critic_optimizer], loss)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
