"""TD3: "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al. 2018)."""

import torch
from torch import Tensor

from zoo.nn import ActionValues, DeterministicActor, Observation, Task
from zoo.plugin import Adam, Choice, Learner, Target, Transitions, ZooError
from zoo_td3 import Td3Settings


class Td3(Learner[Td3Settings]):
    actor: DeterministicActor

    def __init__(self, task: Task, settings: Td3Settings) -> None:
        super().__init__(task, settings)
        self.critics = self.build_critics()
        self.is_joint = self.critics.encoder is self.actor.encoder
        self.target_actor, self.target_critics = Target(self.actor), Target(self.critics)
        self.noise_scales = torch.tensor(settings.noise_scales) if settings.noise_scales else None

        decay = self.scalars.critic_weight_decay if settings.critic_weight_decay else None
        # Given a shared encoder, the actor's loss would raise Q by changing the features.
        self.actor_optimizer = Adam(self.actor.mlp if self.is_joint else self.actor, self.scalars.learning_rate)
        self.critic_optimizer = Adam(self.critics, self.scalars.critic_learning_rate, weight_decay=decay)

    @staticmethod
    def build_actor(task: Task, settings: Td3Settings) -> DeterministicActor:
        scales = settings.noise_scales
        if scales and len(scales) != task.continuous:
            raise ZooError(
                f"noise_scales has {len(scales)} numbers. Give one for each of {task.continuous} action dimensions."
            )
        noise = [settings.noise.end * scale for scale in scales] or settings.noise.end
        return DeterministicActor(task, settings.hidden, settings.activation, noise, settings.layer_norm)

    def build_critics(self) -> ActionValues:
        # An image encoder that the actor's loss trains soon saturates the tanh, and the actor never recovers.
        task, settings = self.task, self.settings
        encoder = self.actor.encoder if settings.share_encoder else None
        return ActionValues(
            task, settings.hidden, settings.activation, copies=2, encoder=encoder, layer_norm=settings.layer_norm
        )

    @property
    def saved_actor(self) -> DeterministicActor:
        return self.target_actor.network if self.settings.average_actor else self.actor

    @property
    def memory_size(self) -> int:
        return self.task.continuous if self.settings.noise_type == "ou" else 0

    def explore(self, obs: Observation, memory: Tensor) -> Choice:
        action = self.actor.forward(obs).mean
        noise = self.scalars.noise * torch.randn_like(action)
        if self.noise_scales is not None:
            noise = noise * self.noise_scales
        if self.settings.noise_type == "ou":
            dt = self.scalars.ou_dt
            noise = memory = memory * (1 - self.scalars.ou_theta * dt) + dt.sqrt() * noise
        return Choice((action + noise).clamp(-1, 1), memory)

    def update(self, batch: Transitions) -> dict[str, Tensor]:
        if self.is_joint:
            return self.update_jointly(batch)
        next_action = self.add_target_noise(self.target_actor.network.forward(batch.next_obs).mean)
        next_values = self.target_critics.network.forward(batch.next_obs, next_action)
        critic_loss = self.compute_critic_loss(batch, self.critics.forward(batch.obs, batch.action), next_values)
        self.critic_optimizer.minimize(critic_loss)
        if not self.every(self.settings.policy_delay):
            return {"critic_loss": critic_loss}

        actor_loss = self.compute_actor_loss(self.actor.encoder(batch.obs), self.critics.encoder(batch.obs))
        self.actor_optimizer.minimize(actor_loss)
        self.update_targets()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def update_jointly(self, batch: Transitions) -> dict[str, Tensor]:
        """Update with a shared encoder: encode each observation once, and take both gradients at the same weights."""
        target_actor, target_critics = self.target_actor.network, self.target_critics.network
        features, next_features = self.critics.encoder(batch.obs), target_critics.encoder(batch.next_obs)
        next_values = target_critics.head(next_features, self.add_target_noise(target_actor.head(next_features)))
        critic_loss = self.compute_critic_loss(batch, self.critics.head(features, batch.action), next_values)
        if not self.every(self.settings.policy_delay):
            self.critic_optimizer.minimize(critic_loss)
            return {"critic_loss": critic_loss}

        actor_loss = self.compute_actor_loss(features.detach(), features.detach())
        critic_gradient = self.critic_optimizer.gradient(critic_loss)
        self.actor_optimizer.minimize(actor_loss)
        self.critic_optimizer.step(critic_gradient)
        self.update_targets()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def add_target_noise(self, action: Tensor) -> Tensor:
        """Add clipped noise to the target `action`, so that the actor can't exploit a narrow peak in the critics."""
        limit = self.scalars.target_noise_clip
        noise = (self.scalars.target_noise * torch.randn_like(action)).clamp(-limit, limit)
        return (action + noise).clamp(-1, 1)

    def compute_critic_loss(self, batch: Transitions, values: Tensor, next_values: Tensor) -> Tensor:
        """Return the sum of the critics' mean squared errors. Values are shaped `[critics, batch]`."""
        target = torch.addcmul(batch.reward, batch.discount, next_values.amin(0))
        return (values - target).square().sum() / len(target)

    def compute_actor_loss(self, actor_features: Tensor, critic_features: Tensor) -> Tensor:
        """A saturated tanh passes no gradient, so without the penalty an early mistake can be permanent."""
        outputs = self.actor.mlp.forward(actor_features)
        value = self.critics.head(critic_features, outputs.tanh(), copy=0).mean()
        return self.scalars.saturation_penalty * outputs.square().sum(-1).mean() - value

    def update_targets(self) -> None:
        self.target_actor.update(self.scalars.tau)
        self.target_critics.update(self.scalars.tau)
