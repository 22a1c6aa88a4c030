"""Small tasks that each test one capability, and are learned in about a second."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from toy_envs import UNIT

CHOICES = np.linspace(-0.8, 0.8, 5)


class Aim(gym.Env):
    """One step: output the target. The reward is minus the absolute error, so ignoring the observation scores -0.4."""

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(len(CHOICES)) if discrete else UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.8, 0.8)
        self.observation = self.observe().astype(self.observation_space.dtype)
        return self.observation, {}

    def step(self, action):
        estimate = action[0] if self.action_space == UNIT else CHOICES[action]
        return self.observation, -abs(float(estimate) - self.target), True, False, {}


class BadlyScaled(Aim):
    """The target is a small change in a number near 1000, beside noise that is a thousand times as wide."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def observe(self):
        return np.array([1000 + self.target, 1000 * self.np_random.normal()])


class Stripe(Aim):
    """The target is the height of a stripe in an image."""

    observation_space = spaces.Box(0, 255, (16, 16, 1), np.uint8)

    def observe(self):
        image, row = np.zeros((16, 16, 1)), round(7 + 7 * self.target)
        image[row : row + 2] = 255
        return image


class Traffic(Aim):
    """The target is the gap between the agent, which is the first feature, and the nearest of three cars ahead."""

    observation_space = spaces.Box(-5, 5, (4,))

    def observe(self):
        ego = self.np_random.uniform(-1, 1)
        cars = ego + self.target + np.array([0, *self.np_random.uniform(0, 1, 2)])
        return np.array([ego, *self.np_random.permutation(cars)])


class Doors(gym.Env):
    """The reward is the action's value, but only the actions in the mask are allowed."""

    observation_space = UNIT
    action_space = spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action - 1], "the action is masked"
        self.time += 1
        observation, info = self.observe()
        return observation, float(action), self.time == 3, False, info

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return np.zeros(1, np.float32), {"action_mask": self.mask}
