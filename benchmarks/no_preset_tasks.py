"""The tasks of the no-preset benchmark. Defaults may be tuned on the first half only."""

import importlib
from functools import partial
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

Env = gym.Env[Any, Any]

# The peers' runs are capped, since their defaults need minutes for these many steps.
STEPS = {"sac": 30_000, "td3": 30_000, "dqn": 30_000, "ppo": 200_000}
EVALUATION_COUNT = 6
EVALUATION_EPISODES, FIRST_EVALUATION_SEED = 20, 10_000


class Task(NamedTuple):
    env_id: str
    half: Literal["tuning", "test"]
    is_discrete: bool = False
    observation_scale: float = 1
    reward_scale: float = 1
    """Scores are divided by it again."""
    max_episode_steps: int | None = None

    @property
    def algorithms(self) -> list[str]:
        return ["dqn", "ppo"] if self.is_discrete else ["sac", "td3", "ppo"]


TASKS = {
    "hopper": Task("Hopper-v5", "tuning"),
    "double-pendulum": Task("InvertedDoublePendulum-v5", "tuning"),
    "scaled-pendulum": Task("Pendulum-v1", "tuning", observation_scale=1e-3, reward_scale=1e3),
    "mountain-car": Task("MountainCarContinuous-v0", "tuning"),
    "lander": Task("LunarLander-v3", "tuning", is_discrete=True),
    "minigrid": Task("minigrid:MiniGrid-Empty-Random-6x6-v0", "tuning", is_discrete=True),
    "walker": Task("Walker2d-v5", "test"),
    "scaled-reacher": Task("Reacher-v5", "test", observation_scale=1e2, reward_scale=1e-2),
    "continuous-lander": Task("LunarLanderContinuous-v3", "test"),
    "point-maze": Task("gymnasium_robotics:PointMaze_UMaze-v3", "test"),
    "acrobot": Task("Acrobot-v1", "test", is_discrete=True),
    "minatar": Task("MinAtar/SpaceInvaders-v1", "test", is_discrete=True, max_episode_steps=2000),
}


def make_task_env(name: str) -> Env:
    """Return the task with a flat float32 observation, which every tool's default policy takes."""
    task = TASKS[name]
    if task.env_id.startswith("MinAtar/") and task.env_id not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = gym.make(task.env_id, max_episode_steps=task.max_episode_steps, disable_env_checker=True)
    if task.env_id.startswith("minigrid:"):
        env = importlib.import_module("minigrid.wrappers").ImgObsWrapper(env)
    env = wrappers.FlattenObservation(env)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = wrappers.TransformObservation(env, partial(np.multiply, task.observation_scale, dtype=np.float32), space)
    return wrappers.TransformReward(env, lambda reward: task.reward_scale * float(reward))
