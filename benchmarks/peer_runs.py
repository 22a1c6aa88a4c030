"""Complete runs of the peers, for compare.py. Run by the peers' interpreter.

python peer_runs.py preset sb3|sbx ALGO ENV SEED DIR         rl-zoo3 with its own preset
python peer_runs.py settings sb3|sbx ALGO ENV SEED DIR JSON  the library alone, with zoo's settings
python peer_runs.py rate sb3|sbx ALGO ENV SEED DIR           the steps per second of the library's defaults
python peer_runs.py score sb3|sbx ALGO ENV SEED DIR          the mean return from seeds 10000-10099
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from jobs import LIBRARIES, get_initial_value, make_peer_arguments, make_peer_envs

# The warm-up includes the first updates, and so the compile.
RATE_WARMUP_STEPS, RATE_STEPS = 200, 600


def train_with_preset(model_class: Any, algorithm: str, env: str, seed: str, directory: str) -> None:
    importlib.import_module("rl_zoo3.utils").ALGOS[algorithm] = model_class
    sys.argv[1:] = ["--algo", algorithm, "--env", env, "--seed", seed, "--log-folder", directory, "--verbose", "0"]
    importlib.import_module("rl_zoo3.train").train()


def train_with_settings(model_class: Any, env: str, seed: int, directory: str, settings: dict[str, Any]) -> None:
    envs = make_peer_envs(env, settings["n_envs"], monitor_dir=directory)
    arguments = make_peer_arguments(settings)
    if "target_noise" in settings:
        noise = importlib.import_module("stable_baselines3.common.noise").NormalActionNoise
        zeros = np.zeros(envs.action_space.shape)
        arguments["action_noise"] = noise(zeros, zeros + get_initial_value(settings["noise"]))
    if model_class.__name__ == "TD3":
        arguments |= {"policy_delay": settings["policy_delay"], "target_policy_noise": settings["target_noise"]}
    if settings.get("critic_learning_rate") not in (None, "auto"):
        arguments["qf_learning_rate"] = get_initial_value(settings["critic_learning_rate"])
    if settings["activation"] == "silu":
        arguments["policy_kwargs"]["activation_fn"] = importlib.import_module("flax.linen").silu
    model_class("MlpPolicy", envs, seed=seed, **arguments).learn(settings["steps"]).save(Path(directory, f"{env}.zip"))


def measure_default_rate(model_class: Any, env: str, seed: int) -> float:
    model = model_class("MlpPolicy", env, seed=seed).learn(RATE_WARMUP_STEPS)
    start_time = time.perf_counter()
    model.learn(RATE_STEPS, reset_num_timesteps=False)
    return RATE_STEPS / (time.perf_counter() - start_time)


def evaluate_model(model_class: Any, env: str, directory: str) -> float:
    model, envs = model_class.load(next(Path(directory).rglob(f"{env}.zip"))), gym.make_vec(env, 100, "sync")
    observations, _ = envs.reset(seed=10_000)
    returns, is_running = np.zeros(100), np.ones(100, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(model.predict(observations, deterministic=True)[0])
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return float(returns.mean())


if __name__ == "__main__":
    mode, library, algorithm, env, seed, directory, *rest = sys.argv[1:]
    model_class = getattr(importlib.import_module(LIBRARIES[library]), algorithm.upper())
    if mode == "preset":
        train_with_preset(model_class, algorithm, env, seed, directory)
    elif mode == "settings":
        train_with_settings(model_class, env, int(seed), directory, json.loads(rest[0]))
    elif mode == "rate":
        print(measure_default_rate(model_class, env, int(seed)))
    else:
        print(evaluate_model(model_class, env, directory))
