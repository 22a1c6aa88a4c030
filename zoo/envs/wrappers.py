"""Applying the user's wrappers, and inspecting the wrappers of a built environment."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from zoo.utils.errors import ZooError, name_option
from zoo.utils.imports import get_import_path, import_callable

AnyEnv = gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]
WRAPPER_CLASSES = gym.Wrapper, gym.vector.VectorWrapper


def iterate_layers(env: AnyEnv) -> Iterator[Any]:
    """Yield each wrapper, outermost first, and then the unwrapped environment."""
    yield env
    if isinstance(env, WRAPPER_CLASSES):
        yield from iterate_layers(env.env)


def get_time_limit(env: gym.Env[Any, Any]) -> int | None:
    for layer in iterate_layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            return int(layer._max_episode_steps)
    return None


def apply_wrapper(wrapper: str | Callable[..., Any], env: AnyEnv) -> AnyEnv:
    function: Any = import_callable(wrapper) if isinstance(wrapper, str) else wrapper
    name = wrapper if isinstance(wrapper, str) else get_import_path(wrapper)
    bases, is_batched = getattr(getattr(function, "func", function), "__mro__", ()), not isinstance(env, gym.Env)
    if is_batched and gym.Env in bases:
        raise ZooError(f"The wrapper {name} is for single environments. Use a gymnasium.vector.VectorWrapper.")
    if not is_batched and gym.vector.VectorEnv in bases:
        raise ZooError(f"The wrapper {name} is for vector environments. Use a subclass of gymnasium.Wrapper.")
    try:
        wrapped = function(env)
    except TypeError as error:
        # A callable with `func`, like `functools.partial`, only forwards the call.
        if not is_call_error(error, apply_wrapper, hasattr(function, "func") and type(function).__call__):
            raise
        raise ZooError(
            f"The wrapper {name} can't be called with these arguments ({error}). Give them as "
            f"'{name}(KEY=VALUE)' in {name_option('wrappers', '--wrapper')}, or with functools.partial in Python."
        ) from None
    if not isinstance(wrapped, gym.vector.VectorEnv if is_batched else gym.Env):
        expected = "gymnasium.vector.VectorEnv" if is_batched else "gymnasium.Env"
        raise ZooError(f"The wrapper {name} returned a {type(wrapped).__name__}. It must return a {expected}.")
    return wrapped


def is_call_error(error: BaseException, *callers: object) -> bool:
    """Return whether `error` was raised directly in one of the functions `callers`, as for a signature mismatch."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is getattr(caller, "__code__", None) for caller in callers)


def refuse_running_statistics(env: AnyEnv) -> None:
    """Raise a `ZooError` for a wrapper that updates running statistics. Frozen statistics are accepted.

    They are not saved with the agent, and each instance has its own.
    """
    layers, base = list(iterate_layers(env)), env.unwrapped
    if isinstance(base, gym.vector.SyncVectorEnv):
        layers += iterate_layers(base.envs[0])
    elif isinstance(base, gym.vector.AsyncVectorEnv):
        # Its sub-environments are in other processes, where only Gymnasium's own wrappers can be recognised.
        for attribute, name in {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}.items():
            has_wrapper = all(base.call("has_wrapper_attr", each)[0] for each in (attribute, "update_running_mean"))
            if has_wrapper and base.get_attr("update_running_mean")[0]:
                raise _make_statistics_error(name, scales_rewards="Reward" in name)
    for layer in layers:
        # By name, since other libraries and users' wrappers have their own copies of this class.
        has_statistics = any(type(value).__name__ == "RunningMeanStd" for value in vars(layer).values())
        if has_statistics and isinstance(layer, WRAPPER_CLASSES) and getattr(layer, "update_running_mean", True):
            name = type(layer).__name__
            scales_rewards = isinstance(layer, gym.wrappers.NormalizeReward | gym.RewardWrapper) or "Reward" in name
            raise _make_statistics_error(name, scales_rewards)


def _make_statistics_error(wrapper_name: str, scales_rewards: bool) -> ZooError:
    setting = "normalize_rewards" if scales_rewards else "normalize_observations"
    return ZooError(
        f"The wrapper {wrapper_name} keeps running statistics that are not saved with the agent, so scores would be "
        f"wrong. Remove it, and use the setting {setting}=true."
    )
