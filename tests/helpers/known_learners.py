"""Learners whose networks are set to known functions, and small batches with closed-form expected values."""

import numpy as np
import torch
from gymnasium import spaces

from toy_envs import UNIT
from zoo.nn import Task
from zoo.plugin import Rollout, Transitions
from zoo.registry.plugins import get_registry

TWO_CHOICES = spaces.Discrete(2)
# With these settings, the first update trains the actor too.
NO_DELAY = {"sac": {"policy_delay": 1}, "sac-v": {}}


def make_learner(algorithm, action_space=UNIT, observation_space=UNIT, **settings):
    """Build a learner, by default with no hidden layer and a learning rate of 0, so that assigned weights persist."""
    torch.manual_seed(0)
    definition = get_registry().get_algorithm(algorithm)
    settings = definition.settings(**{"hidden": [], "learning_rate": 0, "gamma": 0.5} | settings)
    task = Task(observation_space, action_space, settings.frame_stack, settings.action_mask)
    return definition.load_learner_class()(task, settings.adapt_to_task(task)).eval()


@torch.no_grad()
def set_linear_weights(network, weight=0.0, bias=0.0):
    """Set a single-layer network's parameters. Weights are indexed `[copy, input, output]`; a scalar fills all."""
    for parameter, values in ((network.mlp.weight0, weight), (network.mlp.bias0, bias)):
        values = torch.tensor(values, dtype=torch.float32)
        parameter.copy_(values.reshape(parameter.shape) if values.ndim else values)


def make_column(values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def make_transitions(obs, action, reward, next_obs, discount):
    action = torch.tensor(action).reshape(len(obs), -1)
    return Transitions(
        {"obs": make_column(obs)},
        action,
        make_column(reward)[:, 0],
        {"obs": make_column(next_obs)},
        make_column(discount)[:, 0],
    )


def make_rollout(obs, action, reward, next_obs, ends):
    """Build a one-environment `Rollout`. In `ends`, `.` continues, `x` terminates, `|` truncates and `_` is padding."""

    def get_mask(characters):
        return torch.tensor([[end in characters] for end in ends])

    observations, next_observations = ({"obs": make_column(values)[..., None]} for values in (obs, next_obs))
    action = torch.tensor(action).reshape(len(obs), 1, -1)
    return Rollout(
        observations,
        action,
        make_column(reward),
        next_observations,
        get_mask("x"),
        get_mask("x|_"),
        get_mask(".x|"),
        {},
    )


def run_update(learner, batch):
    """Run one update, increment the update count as the engine does, and return the metrics as floats."""
    metrics = learner.update(batch)
    learner.update_counter.updates += 1
    return {name: value.item() for name, value in metrics.items()}


def get_first_gradient(optimizer):
    """Return the gradient of Adam's first step, which is 10 times its running mean after that step."""
    return (10 * optimizer.mean).tolist()


def flatten_parameters(network):
    return np.concatenate([parameter.detach().numpy().ravel() for parameter in network.parameters()])
