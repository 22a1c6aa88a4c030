"""One run of the no-preset benchmark, on one core: python no_preset_run.py TOOL ALGO TASK SEED STEPS.

It prints JSON, whose `curve` has the steps, the CPU seconds of training so far, and the mean return at each evaluation.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
from jobs import LIBRARIES
from no_preset_tasks import EVALUATION_COUNT, EVALUATION_EPISODES, FIRST_EVALUATION_SEED, TASKS, make_task_env

DISTRIBUTIONS = {"zoo": "zoo-rl", "sb3": "stable-baselines3", "sbx": "sbx-rl"}

Point = tuple[int, float, float]


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and its finished children, such as a compiler."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def evaluate_policy(act: Callable[[Any], Any], task: str) -> float:
    envs = gym.vector.SyncVectorEnv([partial(make_task_env, task)] * EVALUATION_EPISODES)
    observations, _ = envs.reset(seed=FIRST_EVALUATION_SEED)
    returns, is_running = np.zeros(EVALUATION_EPISODES), np.ones(EVALUATION_EPISODES, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean()) / TASKS[task].reward_scale


def train_peer(library: str, algorithm: str, task: str, seed: int, steps: int) -> list[Point]:
    importlib.import_module("torch").set_num_threads(1)
    model_class = getattr(importlib.import_module(LIBRARIES[library]), algorithm.upper())
    model, evaluation_seconds = model_class("MlpPolicy", make_task_env(task), seed=seed), 0.0
    curve: list[Point] = []

    def add_point(step: int) -> None:
        nonlocal evaluation_seconds
        start_seconds = read_cpu_seconds()
        score = evaluate_policy(lambda observations: model.predict(observations, deterministic=True)[0], task)
        curve.append((step, start_seconds - evaluation_seconds, score))
        evaluation_seconds += read_cpu_seconds() - start_seconds

    def on_step(*_: object) -> bool:
        if len(curve) + 1 < EVALUATION_COUNT and model.num_timesteps >= steps * (len(curve) + 1) // EVALUATION_COUNT:
            add_point(model.num_timesteps)
        return True

    add_point(model.learn(steps, callback=on_step).num_timesteps)
    return curve


def train_zoo(algorithm: str, task: str, seed: int, steps: int) -> list[Point]:
    """A function has no id, so no preset applies. The curve comes from checkpoints, once training has ended."""
    import zoo

    seconds_by_step = {0: 0.0}

    class CpuTimer(zoo.Callback):
        def on_metrics(self, run: zoo.Run, metrics: dict[str, Any]) -> None:
            seconds_by_step[run.step] = read_cpu_seconds()

    interval = -(-steps // EVALUATION_COUNT)
    settings = {"steps": steps, "seed": seed, "eval_every": steps, "eval_episodes": 1, "final_episodes": 1}
    settings |= {"log_every": interval, "checkpoint_every": interval, "keep_checkpoints": EVALUATION_COUNT + 1}
    with TemporaryDirectory() as directory:
        os.environ["ZOO_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{directory}/cache"
        env, out = partial(make_task_env, task), f"{directory}/run"
        run = zoo.train(algorithm, env, config=settings, out=out, progress=False, callbacks=[CpuTimer()])
        return [
            (step, seconds, evaluate_policy(zoo.load(run.path / "checkpoints" / str(step)).act, task))
            for step, seconds in seconds_by_step.items()
        ]


if __name__ == "__main__":
    tool, algorithm, task, seed, steps = sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[-1]])
    train = train_zoo if tool == "zoo" else partial(train_peer, tool)
    curve = [(step, round(seconds, 1), round(score, 3)) for step, seconds, score in train(algorithm, task, seed, steps)]
    print(json.dumps({"version": version(DISTRIBUTIONS[tool]), "curve": curve}))
