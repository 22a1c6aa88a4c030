"""A third-party algorithm whose actor uses plain torch layers, and environments for the export and Hub tests."""

from typing import ClassVar, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import zoo
from support import train_tiny
from toy_envs import Noise, Reach
from zoo.nn import Actor, Gaussian
from zoo.plugin import Algorithm, Learner, OnPolicySettings, hookimpl, setting


class LayerSettings(OnPolicySettings):
    layers: Literal["conv", "norms", "gru", "lstm", "cell", "noisy", "branching"] = setting("norms", "The network.")
    label: str = setting("plain", "Any text.")


class LayerActor(Actor):
    def __init__(self, task, kind):
        super().__init__()
        self.kind = kind
        self.memory_size = {"gru": 8, "cell": 8, "lstm": 16}.get(kind, 0)
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Dropout(), nn.GELU())
        self.body[1].running_mean.normal_()
        if kind == "conv":
            self.body = nn.Sequential(nn.Unflatten(1, (1, 3, 1)), nn.Conv2d(1, 4, 2, padding=(0, 1)), nn.Flatten())
            self.body.append(nn.Linear(16, 8))
        self.core = {"gru": nn.GRU, "lstm": nn.LSTM, "cell": nn.GRUCell}.get(kind, nn.Linear)(8, 8)
        self.head = nn.Linear(8, task.continuous)
        self.log_std = nn.Parameter(torch.zeros(task.continuous))

    def forward(self, obs):
        features = self.core(self.body(obs["obs"]))
        if self.kind == "noisy":
            features = features + torch.randn_like(features)
        if self.kind == "branching" and features.sum() > 0:
            features = -features
        return Gaussian(self.head(features), self.log_std)

    def step(self, obs, memory):
        if not self.memory_size:
            return self.forward(obs), memory
        features = self.body(obs["obs"])
        if self.kind == "cell":
            memory = self.core(features, memory)
        elif self.kind == "gru":
            memory = self.core(features[None], memory[None])[1][0]
        else:
            memory = torch.cat(self.core(features[None], memory[None].chunk(2, -1))[1], -1)[0]
        return Gaussian(self.head(memory[:, :8]), self.log_std), memory


class NoOpLearner(Learner):
    @staticmethod
    def build_actor(task, settings):
        return LayerActor(task, settings.layers)

    def update(self, batch):
        return {}


@hookimpl
def register_algorithms(register):
    register(
        Algorithm(
            name="layers",
            summary="No-op.",
            settings=LayerSettings,
            learner=f"{__name__}:NoOpLearner",
            actions=("continuous",),
        )
    )


def train_layers(**settings):
    return zoo.train("layers", "Pendulum-v1", imports=[__name__], steps=40, eval_every=0, progress=False, **settings)


class Masked(Noise):
    """Allows one action of five at each step."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(5, start=-2))

    def reset(self, **options):
        return super().reset(**options)[0], self.make_info()

    def step(self, action):
        assert self.mask[action + 2]
        return *super().step(action)[:4], self.make_info()

    def make_info(self):
        self.mask = np.eye(5, dtype=np.int8)[self.np_random.integers(5)]
        return {"action_mask": self.mask}


class Account(Reach):
    """Takes arguments that must stay private."""

    def __init__(self, scale=1.0, offset=0.0, api_key=None, data=None, note=None):
        super().__init__(scale, offset)


class Bar(Noise):
    """Draws a red bar that grows, on a frame with odd sides."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, length=7, fps=10, drawing="works"):
        super().__init__(spaces.Box(990, 1010, (3,)), length=length)
        self.render_mode, self.drawing = render_mode, drawing
        self.metadata = self.metadata | {"render_fps": fps}

    def render(self):
        if self.drawing == "raises" and self.time == 3:
            raise RuntimeError("rendering failed")
        frame = np.full((61, 81, 3), 255, np.uint8)
        frame[:, : 10 * (1 + self.time % 8)] = 204, 77, 77
        return None if self.drawing == "nothing" else frame


class Configurable(gym.Env):
    """Takes any arguments, and records the latest. An episode is one step with the reward `reward`."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)
    latest_kwargs = None

    def __init__(self, reward=1.0, **kwargs):
        self.reward, Configurable.latest_kwargs = reward, kwargs

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, True, False, {}


class ScaleReward(gym.RewardWrapper):
    def __init__(self, env, factor=1, label=None):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def train_configurable(env="Configurable-v0", **options):
    return train_tiny("dqn", env, **{"steps": 4, "warmup_steps": 2, "batch_size": 2} | options)


gym.register("Configurable-v0", Configurable)
gym.register("Account-v0", Account)
gym.register("Art/Bar-v0", Bar)
