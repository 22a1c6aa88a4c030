"""A2C: the actor-critic of "Asynchronous Methods for Deep Reinforcement Learning" (Mnih et al. 2016)."""

import torch
from torch import Tensor

from zoo.nn import Distribution, StateValues, StochasticActor, Task, masked_mean, n_step_returns
from zoo.plugin import Adam, Learner, Rollout, Target, make_policy_gradient_optimizers
from zoo_a2c import A2cSettings


class A2c(Learner[A2cSettings]):
    actor: StochasticActor

    def __init__(self, task: Task, settings: A2cSettings) -> None:
        super().__init__(task, settings)
        copies, encoder = 2 if settings.twin_critics else None, self.actor.encoder if settings.share_encoder else None
        self.critics = StateValues(task, settings.hidden, settings.activation, copies, settings.embedding, encoder)

        # With one loss for both networks, only the actor's optimiser steps a shared encoder.
        critic = [self.critics.mlp if settings.share_encoder and not settings.critic_first else self.critics]
        self.actor_optimizer, self.critic_optimizer = make_policy_gradient_optimizers(self.actor, critic, self.scalars)
        self.target_critics = Target(self.critics) if settings.tau < 1 else None

    @staticmethod
    def build_actor(task: Task, settings: A2cSettings) -> StochasticActor:
        return StochasticActor(task, settings.hidden, settings.activation, settings.initial_std, settings.embedding)

    def update(self, batch: Rollout) -> dict[str, Tensor]:
        policy, values = self.compute_policy_and_values(batch)
        returns = self.compute_returns(batch, None if self.target_critics else values)
        errors = (values - returns).square()
        value_loss = masked_mean(errors.mean(0) if self.settings.twin_critics else errors, batch.valid)
        critic_loss = self.scalars.value_weight * value_loss
        if self.settings.critic_first:
            self.critic_optimizer.minimize(critic_loss)
            policy, values = self.compute_policy_and_values(batch)

        # Both sides of an advantage come from the same critic, or a target's lag would count as a gain.
        if self.settings.critic_first or self.target_critics:
            returns = self.compute_returns(batch, values)
        advantage = returns - self.reduce_critics(values.detach())
        policy_loss = -masked_mean(advantage * policy.log_prob(batch.action), batch.valid)
        entropy = masked_mean(policy.entropy(), batch.valid)
        actor_loss = policy_loss - self.scalars.entropy_bonus * entropy
        if self.settings.critic_first:
            self.actor_optimizer.minimize(actor_loss)
        else:
            Adam.minimize_together([self.actor_optimizer, self.critic_optimizer], actor_loss + critic_loss)

        if self.target_critics:
            self.target_critics.update(self.scalars.tau)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def compute_policy_and_values(self, batch: Rollout) -> tuple[Distribution, Tensor]:
        features = self.actor.encoder.forward(batch.obs)
        values = self.critics.head(features) if self.settings.share_encoder else self.critics.forward(batch.obs)
        return self.actor.head(features, batch.obs), values

    @torch.no_grad()
    def compute_returns(self, batch: Rollout, values: Tensor | None) -> Tensor:
        """Bootstrap from the critics, whose `values` of `batch.obs` are reused, or with None from their targets."""
        if values is None:
            assert self.target_critics is not None
            next_value = self.reduce_critics(self.target_critics.network.forward(batch.next_obs))
        else:
            next_value = batch.compute_next_values(
                lambda obs: self.reduce_critics(self.critics.forward(obs)), self.reduce_critics(values)
            )
        gamma, n_step = self.scalars.gamma, self.settings.n_step
        return n_step_returns(batch.reward, next_value, batch.terminated, batch.ended, gamma, n_step)

    def reduce_critics(self, values: Tensor) -> Tensor:
        """Return the minimum of twin critics' values, `[2, time, n_envs]`, or a single critic's values."""
        return values.amin(0) if self.settings.twin_critics else values
