"""Small environments with known answers. Importing this registers those that commands need."""

import os
from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))


class Noise(gym.Env):
    """Random observations from any space. `step` asserts that the action is valid."""

    def __init__(self, observation_space=UNIT, action_space=UNIT, length=7):
        self.observation_space, self.action_space, self.length = deepcopy(observation_space), action_space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), self.np_random.normal(), self.time == self.length, False, {}


class Constant(gym.Env):
    """One observation and a reward of 1, until a time limit of 5."""

    observation_space = UNIT

    def __init__(self, action_space=UNIT):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), 1.0, False, self.time == 5, {}


class Counter(gym.Env):
    """Observes the step number, in one reused array. The reward is the new number."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = UNIT

    def __init__(self, length=3):
        self.length, self.observation = length, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.observation[0] = 0
        return self.observation, {}

    def step(self, action):
        self.observation += 1
        return self.observation, float(self.observation[0]), bool(self.observation[0] == self.length), False, {}


class Reach(gym.Env):
    """One step: the best action is the target, which is observed as `target * scale + offset`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = UNIT

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.8, 0.8)
        return np.float32([self.target * self.scale + self.offset]), {}

    def step(self, action):
        distance = abs(float(action[0]) - self.target)
        return np.float32([self.offset]), -distance, True, False, {"is_success": distance < 0.2, "note": "text"}


class Faulty(Counter):
    """Injects `fault` at step 50: an exception, a process exit, or a non-finite observation or reward."""

    def __init__(self, fault="raise"):
        super().__init__(length=7)
        self.fault, self.steps = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 50:
            if self.fault == "raise":
                raise RuntimeError("the simulator broke")
            if self.fault == "exit":
                os._exit(3)
            observation = observation * np.nan if self.fault == "observation" else observation
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest


class Masked(gym.Env):
    """One of three actions is allowed, and has a reward of 1. The last of 7 steps has no mask."""

    metadata = {"zoo_replay": True}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.allowed = 0, self.np_random.integers(3)
        return np.zeros(1, np.float32), self.get_info()

    def step(self, action):
        reward = float(action == self.allowed)
        self.time, self.allowed = self.time + 1, self.np_random.integers(3)
        return np.zeros(1, np.float32), reward, self.time == 7, False, self.get_info()

    def get_info(self):
        return {}


class InfoMask(Masked):
    def get_info(self):
        return {} if self.time == 7 else {"action_mask": np.arange(3) == self.allowed}


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


for env_class in (Counter, Reach, Faulty):
    gym.register(f"{env_class.__name__}-v0", env_class)
