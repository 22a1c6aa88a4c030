"""The environments of the format-1 fixtures, and the outputs that are compared with the first release's."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPACES = {
    "board": (spaces.Box(0, 255, (17, 17), np.uint8), spaces.Discrete(3)),
    "road": (spaces.Box(0, 4, (9, 3, 1)), spaces.Box(-1, 1, (1,))),
    "float64": (spaces.Box(-np.inf, np.inf, (5,), np.float64), spaces.Box(-2, 2, (2,))),
    "hybrid": (
        spaces.Dict(position=spaces.Box(0, 4, (3,)), cell=spaces.Discrete(5)),
        spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)]),
    ),
}


def draw_observation(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: draw_observation(child, rng) for key, child in space.items()}
    if isinstance(space, spaces.Discrete):
        return int(rng.integers(space.n))
    values = 3 * rng.random(space.shape) * (rng.random(space.shape) < 0.3)
    return (values + 1000 * (space.dtype == np.float64)).astype(space.dtype)


class StoredTask(gym.Env):
    """Sparse observations with loose bounds, large rewards and a mask: inputs whose defaults have changed."""

    metadata = gym.Env.metadata | {"zoo_replay": True}

    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        observation, info = self.observe()
        reward = 20 * float(spaces.flatten(self.action_space, action)[0]) + self.np_random.random()
        return observation, reward, bool(self.np_random.random() < 0.05), False, info

    def observe(self):
        mask = np.roll(np.int8([1, 1, 0]), self.np_random.integers(3))
        return draw_observation(self.observation_space, self.np_random), {"action_mask": mask}


def compute_outputs(agent):
    """The action distribution at each step of a fixed episode, so that frame stacks and memory count too."""
    rng, outputs = np.random.default_rng(0), []
    for _ in range(6):
        observation = draw_observation(agent.observation_space, rng)
        mask = {"action_mask": np.int8([1, 0, 1])} if agent.config.settings["action_mask"] else {}
        outputs += [values.ravel() for values in agent.distribution(observation, **mask).values()]
        outputs.append(spaces.flatten(agent.action_space, agent.act(observation, **mask)))
    return np.concatenate(outputs).tolist()


def summarize_weights(agent):
    """The mean absolute value of each tensor."""
    return {name: tensor.double().abs().mean().item() for name, tensor in agent.policy.state_dict().items()}


gym.register("StoredTask-v0", StoredTask, max_episode_steps=23)
