"""Prints the microseconds that one tool takes to compute actions: python acting.py zoo|sb3."""

import importlib
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

CASES = [("ppo", "CartPole-v1", 64), ("td3", "Pendulum-v1", 64), ("sac", "HalfCheetah-v5", 256)]
CALL_COUNT = 500


def make_action_function(tool: str, algorithm: str, env: str, width: int) -> Callable[[Any], Any]:
    if tool == "sb3":
        model_class = getattr(importlib.import_module("stable_baselines3"), algorithm.upper())
        model = model_class("MlpPolicy", env, policy_kwargs={"net_arch": [width, width]})
        return partial(model.predict, deterministic=True)
    import zoo

    with tempfile.TemporaryDirectory() as out:
        zoo.train(algorithm, env, out=out, steps=64, hidden=[width, width], eval_every=0, progress=False)
        return zoo.load(out).act


if __name__ == "__main__":
    torch.set_num_threads(1)
    for algorithm, env, width in CASES:
        act, (observation, _) = make_action_function(sys.argv[1], algorithm, env, width), gym.make(env).reset(seed=0)
        for name, observations in {"one": observation, "256": np.stack([observation] * 256)}.items():
            min_seconds = min(timeit.repeat(partial(act, observations), number=CALL_COUNT, repeat=3))
            print(f"{algorithm} {env}, {width}x{width}, {name} at once", min_seconds / CALL_COUNT * 1e6)
