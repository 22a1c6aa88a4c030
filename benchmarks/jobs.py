"""The jobs that zoo and its peers are timed on, in zoo's settings."""

import importlib
import re
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

LIBRARIES = {"sb3": "stable_baselines3", "sbx": "sbx"}
POINT_MASS = "PointMass-v0"  # The example of docs/batched-environments.md.
IMAGE_FEATURES = 256  # The output size of zoo's image encoder.

# The peers have none of these parts.
PLAIN_REPLAY = {"layer_norm": False, "average_actor": False, "replay_recency": 0}


class Job(NamedTuple):
    algorithm: str
    env: str
    settings: dict[str, Any]
    stride: int
    """The time is read at multiples of this many steps, which span complete rounds of updates."""
    peers: tuple[str, ...] = ("sbx", "sb3")

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")


def _make_replay_job(algorithm: str, env: str, width: int, batch_size: int) -> Job:
    base_settings = {
        "hidden": [width, width],
        "activation": "relu",
        "batch_size": batch_size,
        "n_envs": 1,
        "warmup_steps": 300,
    }
    settings = base_settings | PLAIN_REPLAY | {"updates_per_step": 1, "update_every": 1, "n_step": 1}
    if algorithm == "dqn":
        settings["double"] = False  # The peers have no double DQN.
    if algorithm == "sac":
        settings["policy_delay"] = 1
    return Job(algorithm, env, settings, stride=100)


def _make_rollout_job(algorithm: str, env: str, n_envs: int, rollout_steps: int, **settings: int) -> Job:
    base_settings = {"n_envs": n_envs, "rollout_steps": rollout_steps, "hidden": [64, 64], "activation": "tanh"}
    return Job(
        algorithm,
        env,
        base_settings | settings,
        stride=max(2048 // (n_envs * rollout_steps), 1) * n_envs * rollout_steps,
    )


def _make_cartpoles_job(n_envs: int) -> Job:
    return _make_rollout_job("ppo", "CartPole-v1", n_envs, 32, batch_size=min(4096, n_envs * 32), epochs=2)


def _make_atari_job(algorithm: str, game: str) -> Job:
    """The network is that of Mnih et al. 2015, with `IMAGE_FEATURES` features and no further hidden layer."""
    settings: dict[str, Any] = {"hidden": [], "frame_stack": 4}
    if algorithm == "ppo":
        settings |= {"n_envs": 8, "rollout_steps": 128, "batch_size": 256, "epochs": 4, "share_encoder": True}
    else:
        settings |= {"n_envs": 1, "batch_size": 32, "updates_per_step": 0.25, "update_every": 1, "n_step": 1}
        settings |= PLAIN_REPLAY | {"warmup_steps": 300, "buffer_size": 20_000, "double": False}
    return Job(algorithm, f"ALE/{game}-v5", settings, stride=1024 if algorithm == "ppo" else 100, peers=("sb3",))


EQUAL_WORK = {
    "td3-small": _make_replay_job("td3", "Pendulum-v1", 64, 128),
    "sac-small": _make_replay_job("sac", "Pendulum-v1", 64, 128),
    "ddpg-small": _make_replay_job("ddpg", "Pendulum-v1", 64, 128),
    "dqn-small": _make_replay_job("dqn", "CartPole-v1", 64, 128),
    "td3-wide": _make_replay_job("td3", "HalfCheetah-v5", 256, 256),
    "sac-wide": _make_replay_job("sac", "HalfCheetah-v5", 256, 256),
    "ddpg-wide": _make_replay_job("ddpg", "HalfCheetah-v5", 256, 256),
    "dqn-wide": _make_replay_job("dqn", "LunarLander-v3", 256, 256),
    "ppo-cartpole": _make_rollout_job("ppo", "CartPole-v1", 8, 32, batch_size=256, epochs=20),
    "ppo-cheetah": _make_rollout_job("ppo", "HalfCheetah-v5", 1, 2048, batch_size=64, epochs=10),
    "a2c-cartpole": _make_rollout_job("a2c", "CartPole-v1", 8, 5)._replace(peers=("sb3",)),
    "sac-hopper": _make_replay_job("sac", "Hopper-v5", 96, 128),
    "td3-walker": _make_replay_job("td3", "Walker2d-v5", 256, 256),
    "sac-walker": _make_replay_job("sac", "Walker2d-v5", 256, 256),
    "sac-pusher": _make_replay_job("sac", "Pusher-v5", 256, 192),
    "ppo-hopper": _make_rollout_job("ppo", "Hopper-v5", 1, 2048, batch_size=128, epochs=10),
    "ppo-1024": _make_cartpoles_job(1024),
    "ppo-pong": _make_atari_job("ppo", "Pong"),
    "dqn-pong": _make_atari_job("dqn", "Pong"),
    # Nothing was tuned on these shapes and games.
    "sac-untuned": _make_replay_job("sac", "Reacher-v5", 96, 64),
    "td3-small-untuned": _make_replay_job("td3", "Swimmer-v5", 80, 96),
    "td3-wide-untuned": _make_replay_job("td3", "Ant-v5", 256, 128),
    "sac-wide-untuned": _make_replay_job("sac", "Swimmer-v5", 288, 224),
    "ppo-untuned": _make_rollout_job("ppo", "Swimmer-v5", 1, 1536, batch_size=96, epochs=8),
    "ppo-768-untuned": _make_rollout_job("ppo", "CartPole-v1", 768, 48, batch_size=6144, epochs=2),
    "ppo-atari-untuned": _make_atari_job("ppo", "Qbert"),
    "dqn-atari-untuned": _make_atari_job("dqn", "Qbert"),
}
SCALING = {f"ppo-{n_envs}": _make_cartpoles_job(n_envs) for n_envs in (64, 256, 1024, 4096)}

# These are timed for zoo only.
LARGE = {
    "dqn-256": _make_replay_job("dqn", "CartPole-v1", 256, 256),
    "sac-1024": _make_replay_job("sac", "HalfCheetah-v5", 1024, 1024),
    "ppo-point-mass": Job("ppo", POINT_MASS, {"n_envs": 4096}, stride=4096 * 32, peers=()),
    "a2c-pong": Job("a2c", "ALE/Pong-v5", {}, stride=400, peers=()),
    "dqn-pong-preset": Job("dqn", "ALE/Pong-v5", {"warmup_steps": 300}, stride=100, peers=()),
}
THROUGHPUT_JOBS = EQUAL_WORK | SCALING | LARGE

ZOO_VARIANTS: dict[str, dict[str, str]] = {
    "zoo": {},
    "zoo-bf16": {"precision": "bf16"},
    "zoo-eager": {"engine": "eager"},
    "cuda": {"device": "cuda"},
    "cuda-eager": {"device": "cuda", "engine": "eager"},
}

TO_TRAINED = {
    "td3": ("td3", "Pendulum-v1"),
    "sac": ("sac", "Pendulum-v1"),
    "ddpg": ("ddpg", "Pendulum-v1"),
    "ppo": ("ppo", "CartPole-v1"),
    "ppo-lander": ("ppo", "LunarLander-v3"),
}

COLD_COMPILE = {
    "sac": "sac Walker2d-v5 --steps 6k",
    "ppo-untuned": "ppo Swimmer-v5 --steps 40k --set hidden=[96,96] --set batch_size=96",
    "td3-untuned": "td3 Pusher-v5 --steps 6k --set hidden=[160,160] --set batch_size=96",
}

# SAC's published mean return at 300,000 steps. The defaults were tuned on the first three tasks only.
GOALS = {"HalfCheetah-v4": 8593, "Hopper-v4": 2160, "Ant-v4": 3532, "Walker2d-v4": 2470, "Humanoid-v4": 3015}


def read_example(page_name: str) -> str:
    """Return the first Python block of a page under docs/."""
    page = (Path(__file__).absolute().parents[1] / "docs" / page_name).read_text(encoding="utf-8")
    return str(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])


def make_peer_envs(env: str, n_envs: int, monitor_dir: str | None = None) -> Any:
    make = importlib.import_module("stable_baselines3.common.env_util").make_vec_env
    # By default they are made for rendering, and LunarLander then simulates exhaust, which is ten times slower.
    return make(env, n_envs, monitor_dir=monitor_dir, env_kwargs={"render_mode": None})


def make_peer_atari_envs(env: str, n_envs: int, frame_stack: int, uses_subprocesses: bool) -> Any:
    """Build zoo's protocol from SB3's wrappers: sticky actions, a frame skip of 4, and no reset at a lost life."""
    vec_env = importlib.import_module("stable_baselines3.common.vec_env")
    envs = importlib.import_module("stable_baselines3.common.env_util").make_atari_env(
        f"ale_py:{env}",
        n_envs,
        env_kwargs={"frameskip": 1, "render_mode": None},  # The wrapper skips the frames.
        wrapper_kwargs={"terminal_on_life_loss": False},
        vec_env_cls=vec_env.SubprocVecEnv if uses_subprocesses else vec_env.DummyVecEnv,
    )
    return vec_env.VecFrameStack(envs, frame_stack)


def get_initial_value(setting: Any) -> Any:
    return float(setting.partition("..")[0]) if isinstance(setting, str) else setting


def make_peer_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert zoo's settings to the arguments of an SB3 or SBX model. Schedules keep their first value."""
    names = {
        "batch_size": "batch_size",
        "warmup_steps": "learning_starts",
        "rollout_steps": "n_steps",
        "epochs": "n_epochs",
        "gamma": "gamma",
        "tau": "tau",
        "gae_lambda": "gae_lambda",
        "n_step": "n_steps",
        "entropy_bonus": "ent_coef",
        "learning_rate": "learning_rate",
    }
    arguments = {
        argument: get_initial_value(settings[setting]) for setting, argument in names.items() if setting in settings
    }
    if "updates_per_step" in settings:
        updates = Fraction(settings["updates_per_step"] * settings["n_envs"] * settings["update_every"])
        updates = updates.limit_denominator(10)
        arguments |= {"train_freq": settings["update_every"] * updates.denominator, "gradient_steps": updates.numerator}
    return arguments | {"policy_kwargs": {"net_arch": settings["hidden"]}}
