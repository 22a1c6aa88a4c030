"""Resident memory over a long run, and the size of a full replay beside its raw data."""

import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import zoo


class ImageEnv(gym.Env[Any, Any]):
    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return np.ones((84, 84), np.uint8), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return np.ones((84, 84), np.uint8), 0.0, False, False, {}


class MemoryRecorder(zoo.Callback):
    def __init__(self) -> None:
        self.mebibytes: list[float] = []

    def on_start(self, run: zoo.Run) -> None:
        self.on_metrics(run, {})

    def on_metrics(self, run: zoo.Run, metrics: dict[str, Any]) -> None:
        self.mebibytes.append(psutil.Process().memory_info().rss / 2**20)


def measure_memory(algorithm: str, env: Any, **settings: Any) -> list[float]:
    """Return the resident memory in MiB at the start, and after each hundredth of the run."""
    recorder = MemoryRecorder()
    with tempfile.TemporaryDirectory() as out:
        zoo.train(algorithm, env, out=out, callbacks=[recorder], progress=False, engine="eager", **settings)
    return recorder.mebibytes


def report_replay(name: str, algorithm: str, env: Any, bytes_per_step: int, steps: int, **settings: Any) -> None:
    """The run is all warm-up, so that only replay grows."""
    sizes = measure_memory(algorithm, env, steps=steps, warmup_steps=steps, eval_every=0, **settings)
    raw = bytes_per_step * steps / 2**20
    print(f"{name}: replay {sizes[-1] - sizes[0]:.0f} MiB, raw data {raw:.0f} MiB, {(sizes[-1] - sizes[0]) / raw:.2f}x")


if __name__ == "__main__":
    # A step's raw data is an observation, an action, a reward and two flags.
    report_replay("HalfCheetah", "td3", "HalfCheetah-v5", 4 * (17 + 6 + 1) + 2, 400_000, n_envs=16)
    report_replay("84x84 images, stacked", "dqn", ImageEnv, 84 * 84 + 14, 50_000, frame_stack=4, max_episode_steps=500)
    for algorithm, env, steps in [("ppo", "CartPole-v1", 400_000), ("td3", "Pendulum-v1", 60_000)]:
        sizes = measure_memory(algorithm, env, steps=steps)
        print(f"{algorithm} {env}, {steps:,} steps: {sizes[11]:.0f} MiB after a tenth, {sizes[-1]:.0f} MiB at the end")
