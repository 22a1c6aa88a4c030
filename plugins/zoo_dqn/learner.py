"""DQN (Mnih et al. 2015), as in "Deep Reinforcement Learning with Double Q-learning" (van Hasselt et al. 2016)."""

import torch
from torch import Tensor

from zoo.nn import Actor, Categorical, EpsilonGreedy, Mlp, Observation, Task
from zoo.plugin import Adam, Choice, Learner, Target, Transitions
from zoo_dqn import DqnSettings


class QNetwork(Actor):
    """Outputs a value for each choice. The value of a multi-dimensional action is the sum over its dimensions."""

    epsilon: Tensor

    def __init__(self, task: Task, settings: DqnSettings) -> None:
        super().__init__()
        self.task = task
        self.encoder = task.encoder(settings.embedding)
        self.mlp = Mlp(
            self.encoder.size, settings.hidden, sum(task.choices), settings.activation, layer_norm=settings.layer_norm
        )
        self.register_buffer("epsilon", torch.tensor(settings.epsilon.end), persistent=False)

    def compute_values(self, obs: Observation) -> Tensor:
        """Return the value of each choice, `[..., sum(task.choices)]`."""
        return self.mlp.forward(self.encoder.forward(obs))

    def forward(self, obs: Observation) -> EpsilonGreedy:
        return EpsilonGreedy(self.task.categorical(self.compute_values(obs), obs), self.epsilon)


class Dqn(Learner[DqnSettings]):
    actor: QNetwork

    def __init__(self, task: Task, settings: DqnSettings) -> None:
        super().__init__(task, settings)
        self.target = Target(self.actor)
        self.optimizer = Adam(self.actor, self.scalars.learning_rate, max_grad_norm=self.scalars.max_grad_norm)

    @staticmethod
    def build_actor(task: Task, settings: DqnSettings) -> QNetwork:
        return QNetwork(task, settings)

    @property
    def saved_actor(self) -> QNetwork:
        is_averaged = self.settings.average_actor and not self.settings.hard_targets  # A hard target is only stale.
        return self.target.network if is_averaged else self.actor

    def explore(self, obs: Observation, memory: Tensor) -> Choice:
        return Choice(EpsilonGreedy(self.actor.forward(obs).values, self.scalars.epsilon).sample(), memory)

    def update(self, batch: Transitions) -> dict[str, Tensor]:
        with torch.no_grad():
            next_values = self.target.network.compute_values(batch.next_obs)
            # The maximum of noisy values is biased upwards, so one network selects and the other evaluates.
            selection_values = self.actor.compute_values(batch.next_obs) if self.settings.double else next_values
            next_action = self.task.categorical(selection_values, batch.next_obs).mode()
            target = torch.addcmul(batch.reward, batch.discount, self.gather_value(next_action, next_values))
        value = self.gather_value(batch.action, self.actor.compute_values(batch.obs))
        loss = compute_huber_loss(value - target, self.scalars.huber_delta).mean()
        self.optimizer.minimize(loss)

        if not self.settings.hard_targets:
            self.target.update(self.scalars.tau)
        elif self.every(self.settings.target_every):
            self.target.update()
        return {"critic_loss": loss, "value": value.detach().mean()}

    def gather_value(self, action: Tensor, values: Tensor) -> Tensor:
        """Return Q(s, a), `[batch]`, for `action`, `[batch, len(choices)]`, from `values`, `[batch, sum(choices)]`."""
        by_dimension = Categorical(values, self.task.choices).logits
        return by_dimension.gather(-1, action.unsqueeze(-1)).sum((-2, -1))


def compute_huber_loss(errors: Tensor, delta: Tensor) -> Tensor:
    """Return the elementwise Huber loss. torch's takes `delta` as a float, so a new value would need recompilation."""
    slope = errors.detach().clamp(-delta, delta)
    return slope * (errors - 0.5 * slope)
