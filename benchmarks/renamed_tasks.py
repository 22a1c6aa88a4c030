"""Registers each task of to_goal.py under another id, with rescaled rewards."""

from functools import partial
from typing import Any

import gymnasium as gym
from jobs import GOALS

PREFIX, REWARD_SCALE = "Renamed", 1000


def make_rescaled_env(env_id: str) -> gym.Env[Any, Any]:
    return gym.wrappers.TransformReward(gym.make(env_id).unwrapped, lambda reward: REWARD_SCALE * float(reward))


for name in GOALS:
    gym.register(PREFIX + name, partial(make_rescaled_env, name), max_episode_steps=gym.spec(name).max_episode_steps)
