"""Cue tasks: each of 20 steps shows a binary cue and rewards the matching action. 20 is perfect, 10 is chance."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """`encode(cue, rng)` gives the observation. Rewards are 0 for an instance's first `zero_reward_steps`."""

    metadata = gym.Env.metadata | {"zoo_replay": True}

    def __init__(self, space=None, encode=None, reward=1.0, is_continuous=False, zero_reward_steps=0):
        self.observation_space = space or spaces.Box(0, 1, (2,))
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        self.encode = encode or (lambda cue, rng: [cue, 1 - cue])
        self.reward, self.is_continuous, self.zero_reward_steps = reward, is_continuous, zero_reward_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.zero_reward_steps = self.time + 1, self.zero_reward_steps - 1
        is_rewarded = (action[0] > 0 if self.is_continuous else action) == self.cue and self.zero_reward_steps < 0
        return self.observe(), self.reward * float(is_rewarded), self.time == 20, False, {}

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return np.asarray(self.encode(self.cue, self.np_random), self.observation_space.dtype)
