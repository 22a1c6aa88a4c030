"""Environments of a user's own, with and without a way to resume them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Walk(gym.Env):
    """A noisy walk. `steps` counts every step that any instance takes."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2).astype(np.float32)
        return self.position, {}

    def step(self, action):
        Walk.steps += 1
        self.position = np.float32(self.position + action + self.wind())
        return self.position, -float(np.abs(self.position).sum()), False, False, {}

    def wind(self):
        return self.np_random.normal(size=2)


class ReplayedWalk(Walk):
    metadata = Walk.metadata | {"zoo_replay": True}


class UnrepeatableWalk(ReplayedWalk):
    def wind(self):
        return np.random.default_rng().normal(size=2)


class SavedWalk(Walk):
    def wind(self):
        return super().wind() + np.random.normal(size=2) + torch.randn(2).numpy()

    def save_state(self):
        return {"position": self.position}

    def load_state(self, state):
        self.position = state["position"]


class ActionObservingWrapper(gym.Wrapper):
    """Sees each action, so it might be passing them to a robot."""

    def step(self, action):
        return super().step(action)
