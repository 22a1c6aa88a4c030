"""A plugin of plain torch layers, which uses none of zoo.nn's built-in networks."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from zoo.nn import Actor, discounted_sums, standardize
from zoo.plugin import Adam, Algorithm, Choice, Learner, OnPolicySettings, hookimpl


class ImageRecallEnv(gym.Env):
    """One half of the first image is white. After two blank images, choosing that half gives a reward of 1."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, self.time = self.np_random.integers(2), 0
        image = np.zeros((16, 16, 1), np.uint8)
        image[8 * self.half : 8 * self.half + 8] = 255
        return image, {}

    def step(self, action):
        self.time += 1
        terminated = self.time == 3
        return np.zeros((16, 16, 1), np.uint8), float(terminated and action == self.half), terminated, False, {}


def make_conv_encoder(space):
    """A vector is treated as an image of one pixel, with many channels."""
    is_image = len(space.shape) == 3
    return nn.Sequential(
        nn.Identity() if is_image else nn.Unflatten(1, (space.shape[0], 1, 1)),
        nn.Conv2d(space.shape[0], 8, 8 if is_image else 1, stride=8),
        nn.ReLU(),
        nn.Flatten(),
        nn.BatchNorm1d(32 if is_image else 8),
    )


class RecurrentActor(Actor):
    memory_size = 16

    def __init__(self, task):
        super().__init__()
        self.task, self.encoder = task, task.encoder()
        self.gru = nn.GRU(self.encoder.size, self.memory_size)
        self.head = nn.Sequential(nn.LayerNorm(self.memory_size), nn.Linear(self.memory_size, sum(task.choices)))

    def step_gru(self, features, memory):
        return self.gru(features[None], memory[None])[0][0]

    def step(self, obs, memory):
        memory = self.step_gru(self.encoder(obs), memory)
        return self.task.categorical(self.head(memory), obs), memory


class PlainSettings(OnPolicySettings):
    defaults: ClassVar = {"encoder": "convolutions", "n_envs": 16, "rollout_steps": 3, "learning_rate": 0.01}


class PlainLearner(Learner):
    """Policy gradients through time, from the memory that each rollout began with."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.optimizer = Adam(self.actor, self.scalars.learning_rate)

    @staticmethod
    def build_actor(task, settings):
        return RecurrentActor(task)

    def explore(self, obs, memory):
        policy, next_memory = self.actor.step(obs, memory)
        return Choice(policy.sample(), next_memory, {"memory": memory})

    def update(self, batch):
        memory, memories = batch.extras["memory"][0], []
        for features, ended in zip(self.actor.encoder(batch.obs), batch.ended, strict=True):
            memories.append(self.actor.step_gru(features, memory))
            memory = memories[-1] * ~ended[:, None]
        policy = self.task.categorical(self.actor.head(torch.stack(memories)), batch.obs)
        returns = discounted_sums(batch.reward, self.scalars.gamma * ~batch.ended)
        loss = -(policy.log_prob(batch.action) * standardize(returns)).mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


@hookimpl
def register_algorithms(register):
    learner = f"{__name__}:PlainLearner"
    register(Algorithm(name="plain", summary="", settings=PlainSettings, learner=learner, actions=("discrete",)))


@hookimpl
def register_encoders(register):
    register("convolutions", make_conv_encoder)


@hookimpl
def register_presets(register):
    register("plain", "ZooCheck/*", {"n_envs": 32, "rollout_steps": 2})
