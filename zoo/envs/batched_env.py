"""Inspecting a `gymnasium.vector.VectorEnv`, which is called a batched environment to tell it from zoo's vectors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from zoo.envs.wrappers import get_time_limit, iterate_layers
from zoo.utils.arrays import is_tensor, to_numpy
from zoo.utils.errors import ZooError

BatchedEnv = VectorEnv[Any, Any, Any]


def get_autoreset_mode(env: BatchedEnv, name: str) -> AutoresetMode:
    """Return the declared mode. A wrong guess would train on filler steps, or drop real ones, so there is none."""
    # Gymnasium's own classes write the mode into metadata that all vectors of one environment class share.
    is_shared = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and env.metadata is env.unwrapped.metadata
    try:
        return AutoresetMode(vars(env.unwrapped)["autoreset_mode"] if is_shared else env.metadata.get("autoreset_mode"))
    except ValueError:
        raise ZooError(
            f"{name} does not declare how it resets. Set metadata['autoreset_mode'] to NEXT_STEP, SAME_STEP or "
            "DISABLED of gymnasium.vector.AutoresetMode."
        ) from None


def get_batched_time_limit(env: BatchedEnv) -> int | None:
    if isinstance(base := env.unwrapped, SyncVectorEnv):
        limits = list(map(get_time_limit, base.envs))
        return None if None in limits else max(limit or 0 for limit in limits)
    limit = getattr(base, "max_episode_steps", None) or (env.spec and env.spec.max_episode_steps)
    return int(limit) if limit else None


def find_mask_method(env: BatchedEnv, name: str) -> Callable[[], Any] | None:
    """Return the method `name` of `env` or of a wrapper, or a function that calls it in each sub-environment."""
    for layer in iterate_layers(env):
        if callable(method := getattr(layer, name, None)):
            return method  # type: ignore[no-any-return]
    if isinstance(base := env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and all(base.call("has_wrapper_attr", name)):
        return partial(_call_sub_environments, base, name)
    return None


def _call_sub_environments(env: SyncVectorEnv | AsyncVectorEnv, name: str) -> Any:
    return np.fromiter(env.call(name), object)


class BatchedEnvAdapter(VectorEnv[Any, Any, Any]):
    """A `gymnasium.Env` that sets `is_vector_env` and has a vector's attributes, as Isaac Lab's do."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(env.unwrapped, name, None))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


def adapt_if_batched(env: Any) -> Any:
    is_batched = isinstance(env, gym.Env) and getattr(env.unwrapped, "is_vector_env", False)
    return BatchedEnvAdapter(env) if is_batched else env


def close_batched_env(env: BatchedEnv) -> None:
    """The terminal's Ctrl-C also ends the workers of an `AsyncVectorEnv`, whose `close` would then fail."""
    base = env.unwrapped
    if isinstance(base, AsyncVectorEnv) and not all(process.is_alive() for process in base.processes):
        for process in base.processes:
            process.kill()
        base.closed = True
    env.close()


def describe_instance(env: BatchedEnv) -> list[object]:
    """Return what distinguishes `env` from other instances of its class."""
    base = env.unwrapped
    spec = base.envs[0].spec if isinstance(base, SyncVectorEnv) else base.spec
    return [spec and spec.id, repr(env.single_observation_space), repr(env.single_action_space)]


class FirstEnvView(gym.Env[Any, Any]):
    """The first environment of a batch, for a window or a video."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.metadata, self.render_mode = env, env.metadata, env.render_mode

    def render(self) -> Any:
        frames: Any = self._env.render()
        frame = frames[0] if isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4 else frames
        return to_numpy(frame) if is_tensor(frame) else frame
