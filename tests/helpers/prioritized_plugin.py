"""A plugin with a sampler of its own, written against the public API alone."""

from typing import ClassVar, NamedTuple

import numpy as np
import torch

from zoo.nn import Actor, EpsilonGreedy, Mlp
from zoo.plugin import Adam, Algorithm, Learner, OffPolicySettings, ReplaySampler, Transitions, hookimpl


class WeightedBatch(NamedTuple):
    transitions: Transitions
    weight: torch.Tensor


class PrioritizedSampler(ReplaySampler):
    """Draws in proportion to the latest TD error. A new step has priority 1, or 2 if it ends an episode."""

    output_names = ("td_error",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.priorities = np.zeros(self.buffer.size)
        self.exponent = torch.zeros((), device=self.device)  # Python changes it, and the compiled graph reads it.

    def observe(self, step):
        buffer, env_indices = self.buffer, np.arange(self.buffer.n_envs)
        self.priorities[buffer.index(buffer.time, env_indices)] = 0  # That row holds no complete step.
        self.priorities[buffer.index(buffer.time - 1, env_indices)] = 1 + step.ended
        self.exponent.fill_(buffer.time * buffer.n_envs / self.settings.steps)

    def sample(self):
        probabilities = self.priorities / self.priorities.sum()
        indices = self.rng.choice(len(probabilities), self.settings.batch_size, p=probabilities)
        ratio = np.float32(len(self.buffer) * probabilities[indices])
        return {**self.read(indices), "index": indices, "ratio": ratio}

    def make_batch(self, tensors):
        return WeightedBatch(super().make_batch(tensors), tensors["ratio"] ** -self.exponent)

    def receive_outputs(self, tensors, outputs):
        self.priorities[tensors["index"].numpy(force=True)] = outputs["td_error"].abs().numpy(force=True) + 0.01

    def state_dict(self):
        return super().state_dict() | {"priorities": self.priorities}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.priorities[:] = state["priorities"]


class QSettings(OffPolicySettings):
    defaults: ClassVar = {"gamma": 0.9}


class QActor(Actor):
    def __init__(self, task, settings):
        super().__init__()
        self.task, self.encoder = task, task.encoder()
        self.mlp = Mlp(self.encoder.size, settings.hidden, sum(task.choices))
        self.register_buffer("epsilon", torch.tensor(0.2))

    def forward(self, obs):
        return EpsilonGreedy(self.task.categorical(self.mlp(self.encoder(obs)), obs), self.epsilon)


class WeightedQLearner(Learner):
    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.optimizer = Adam(self.actor, self.scalars.learning_rate)

    @staticmethod
    def build_actor(task, settings):
        return QActor(task, settings)

    def update(self, batch):
        steps = batch.transitions
        next_value = self.actor(steps.next_obs).values.logits.detach().amax(-1).sum(-1)
        value = self.actor(steps.obs).values.logits.gather(-1, steps.action[..., None]).sum((-2, -1))
        td_error = steps.reward + steps.discount * next_value - value
        loss = (batch.weight * td_error.square()).mean()
        self.optimizer.minimize(loss)
        return {"loss": loss, "weight": batch.weight.mean(), "td_error": td_error}


@hookimpl
def register_algorithms(register):
    common = {"summary": "Q-learning.", "settings": QSettings, "actions": ("discrete",)}
    learner, sampler = f"{__name__}:WeightedQLearner", f"{__name__}:PrioritizedSampler"
    register(Algorithm(name="prioritized-q", learner=learner, sampler=sampler, **common))
