"""SAC: "Soft Actor-Critic Algorithms and Applications", and before it "Soft Actor-Critic" (Haarnoja et al. 2018)."""

import torch
from torch import Tensor

from zoo.nn import ActionValues, Observation, SquashedActor, StateValues, Task
from zoo.plugin import Adam, Learner, Target, Transitions, add_temperature_loss, make_log_temperature
from zoo_sac import SacSettings, SoftSettings


class SoftLearner[SettingsT: SoftSettings](Learner[SettingsT]):
    """The base of both variants: the actor, twin critics and the temperature."""

    actor: SquashedActor

    def __init__(self, task: Task, settings: SettingsT) -> None:
        super().__init__(task, settings)
        self.critics = ActionValues(task, settings.hidden, settings.activation, 2, layer_norm=settings.layer_norm)
        self.log_temperature = make_log_temperature(settings)
        self.actor_optimizer = Adam([self.actor, self.log_temperature], self.scalars.learning_rate)
        self.averaged_actor = Target(self.actor) if settings.average_actor else None

    @staticmethod
    def build_actor(task: Task, settings: SoftSettings) -> SquashedActor:
        return SquashedActor(task, settings.hidden, settings.activation, settings.layer_norm)

    @property
    def saved_actor(self) -> SquashedActor:
        return self.averaged_actor.network if self.averaged_actor else self.actor

    def compute_soft_value(self, critics: ActionValues, obs: Observation, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return min Q(s, a) - temperature * log pi(a|s) for a sampled action, and log pi(a|s), each `[batch]`."""
        action, log_prob = self.actor.forward(obs).sample_with_log_prob()
        return critics.forward(obs, action).amin(0) - temperature * log_prob, log_prob

    def compute_critic_loss(self, batch: Transitions, next_value: Tensor) -> Tensor:
        """Return half of the sum of the two critics' mean squared errors."""
        target = torch.addcmul(batch.reward, batch.discount, next_value)
        return (self.critics.forward(batch.obs, batch.action) - target).square().mean()

    def update_actor(self, soft_value: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        loss = actor_loss = -soft_value.mean()
        entropy = -log_prob.detach().mean()
        if self.settings.learn_temperature:
            loss = add_temperature_loss(actor_loss, self.log_temperature, entropy, self.scalars.target_entropy)
        self.actor_optimizer.minimize(loss)
        if self.averaged_actor:
            self.averaged_actor.update(self.scalars.tau)
        return {"actor_loss": actor_loss, "entropy": entropy}


class Sac(SoftLearner[SacSettings]):
    """Bootstraps from the soft value under the target critics."""

    def __init__(self, task: Task, settings: SacSettings) -> None:
        super().__init__(task, settings)
        self.target_critics = Target(self.critics)
        self.critic_optimizer = Adam(self.critics, self.scalars.critic_learning_rate)

    def update(self, batch: Transitions) -> dict[str, Tensor]:
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            next_value, _ = self.compute_soft_value(self.target_critics.network, batch.next_obs, temperature)
        critic_loss = self.compute_critic_loss(batch, next_value)
        self.critic_optimizer.minimize(critic_loss)
        self.target_critics.update(self.scalars.tau)
        if not self.every(self.settings.policy_delay):
            return {"critic_loss": critic_loss}

        metrics = self.update_actor(*self.compute_soft_value(self.critics, batch.obs, temperature))
        return {"critic_loss": critic_loss, **metrics, "temperature": temperature}


class SacV(SoftLearner[SoftSettings]):
    """Learns the soft value in a separate network, and bootstraps from that network's target."""

    def __init__(self, task: Task, settings: SoftSettings) -> None:
        super().__init__(task, settings)
        self.value = StateValues(task, settings.hidden, settings.activation, layer_norm=settings.layer_norm)
        self.critic_optimizer = Adam([self.value, self.critics], self.scalars.critic_learning_rate)
        self.target_value = Target(self.value)

    def update(self, batch: Transitions) -> dict[str, Tensor]:
        temperature = self.log_temperature.detach().exp()
        soft_value, log_prob = self.compute_soft_value(self.critics, batch.obs, temperature)
        metrics = self.update_actor(soft_value, log_prob)

        # Neither loss reads the other's network, so one optimiser step trains both.
        value_loss = 0.5 * (self.value.forward(batch.obs) - soft_value.detach()).square().mean()
        critic_loss = self.compute_critic_loss(batch, self.target_value.network.forward(batch.next_obs))
        self.critic_optimizer.minimize(value_loss + critic_loss)
        self.target_value.update(self.scalars.tau)
        return {"critic_loss": critic_loss, "value_loss": value_loss, **metrics, "temperature": temperature}
