"""Small tasks, each of which needs one component of sac-dist."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))
ZERO_OBSERVATION = np.zeros(1, np.float32)


class StepCountingEnv(gym.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.start_episode(), {}

    def step(self, action):
        self.time += 1
        observation, reward, terminated = self.apply_action(action)
        return observation, float(reward), bool(terminated), False, {}


class Recall(StepCountingEnv):
    """A cue, four blank steps, and then a prompt to output the cue."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def start_episode(self):
        self.cue = self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0])

    def apply_action(self, action):
        return np.float32([0, self.time == 5]), self.time == 6 and action == self.cue, self.time == 6


class Chain(StepCountingEnv):
    """Observes the step index. The last step's reward is 1; with `rewards_action`, each reward is the action."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=20, rewards_action=False):
        self.length, self.rewards_action, self.observation_space = length, rewards_action, spaces.Discrete(length + 1)

    def start_episode(self):
        return 0

    def apply_action(self, action):
        return self.time, action if self.rewards_action else self.time == self.length, self.time == self.length


class Bandit(StepCountingEnv):
    observation_space = UNIT

    def __init__(self, action_space, reward_function):
        self.action_space, self.reward_function = action_space, reward_function

    def start_episode(self):
        return ZERO_OBSERVATION

    def apply_action(self, action):
        return ZERO_OBSERVATION, self.reward_function(action, self.np_random), True


def make_quadratic_bandit():
    return Bandit(UNIT, lambda action, _: -((action[0] - 0.5) ** 2))


def make_hybrid_bandit(other=-0.5):
    """Arm 2 at 0.5 is best. The others are best at `other`."""
    peaks, best_settings, widths = (0.5, 0.2, 1.0), (other, other, 0.5), (0.5, 1.0, 1.0)

    def compute_reward(action, _):
        arm = action["arm"]
        return peaks[arm] - widths[arm] * (action["setting"][0] - best_settings[arm]) ** 2

    return Bandit(spaces.Dict(arm=spaces.Discrete(3), setting=UNIT), compute_reward)


class Grid(StepCountingEnv):
    """Three by three, with a reward of 1 for reaching the last cell."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(4)

    @staticmethod
    def move(cell, action):
        row, column = np.clip(np.add(divmod(cell, 3), [(0, 1), (1, 0), (0, -1), (-1, 0)][action]), 0, 2)
        return int(3 * row + column)

    def start_episode(self):
        self.cell = int(self.np_random.integers(8))
        return self.cell

    def apply_action(self, action):
        self.cell = self.move(self.cell, action)
        return self.cell, self.cell == 8, self.cell == 8


class PointMass(StepCountingEnv):
    """The position moves by the action, a little noise, and the wind which is observed with it."""

    observation_space = spaces.Dict(position=spaces.Box(-2, 2, (1,)), wind=UNIT)
    action_space = UNIT

    def __init__(self, wind=0.0):
        self.strength = wind

    def observe(self):
        self.wind = self.np_random.uniform(-1, 1, 1) * bool(self.strength)
        return {"position": np.float32(self.position), "wind": np.float32(self.wind)}

    def start_episode(self):
        self.position = self.np_random.uniform(-1, 1, 1)
        return self.observe()

    def apply_action(self, action):
        displacement = 0.3 * action + self.strength * self.wind + self.np_random.normal(0, 0.02)
        self.position = np.clip(self.position + displacement, -2, 2)
        return self.observe(), -abs(self.position[0]), self.time == 10


class Corridor(StepCountingEnv):
    """Action 1 advances one cell and action 0 goes back two. Only the last cell has a reward."""

    LENGTH = 30
    observation_space, action_space = spaces.Discrete(LENGTH), spaces.Discrete(2)

    def start_episode(self):
        self.cell = 0
        return 0

    def apply_action(self, action):
        self.cell = self.cell + 1 if action else max(self.cell - 2, 0)
        is_at_end = self.cell == self.LENGTH - 1
        return self.cell, is_at_end, is_at_end
