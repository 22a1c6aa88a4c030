"""Calling an environment's `reset` and `step`, and checking the results against Gymnasium's contract."""

import linecache
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np

from zoo.envs.config import Env, EnvConfig
from zoo.envs.observations import InvalidValueError, ObservationRows, describe_value
from zoo.envs.spaces import ACTION_MASK
from zoo.envs.wrappers import AnyEnv
from zoo.utils.errors import ZooError, runs_user_code

MASK_METHOD = "action_masks"
RETURN_VALUES = {"reset": "(observation, info)", "step": "(observation, reward, terminated, truncated, info)"}
RESET_SIGNATURE_ERROR = re.compile(r"\breset\(\) got an unexpected keyword argument '(seed|options)'")

_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The object that steps each open environment, by the `id` of the unwrapped environment."""


def claim_instance(env_config: EnvConfig, env: AnyEnv, owner: object) -> None:
    """Record that `owner` alone steps `env`, until `release_instance`."""
    if _owners.setdefault(id(env.unwrapped), owner) is owner:
        return
    if env_config.is_instance:
        raise ZooError(f"This {type(env.unwrapped).__name__} is already being stepped by training or evaluation.")
    settings = "eval_every=0" if isinstance(env, gym.vector.VectorEnv) else "n_envs=1 and eval_every=0"
    raise ZooError(
        f"{env_config.name} returned the same {type(env.unwrapped).__name__} instance twice, and parallel "
        "environments and evaluation each need their own. It must create a new environment at each call, as "
        f"`lambda: MyEnv()` does. To train on one instance, set {settings}."
    )


def release_instance(env: AnyEnv, owner: object) -> None:
    if _owners.get(id(env.unwrapped)) is owner:
        del _owners[id(env.unwrapped)]


class CheckedEnv:
    """Owns `env`, an instance of `env_config`, until `close`. It writes observations into a row of `rows`."""

    def __init__(self, env_config: EnvConfig, env: Env) -> None:
        self.env, self._name = env, env_config.name
        claim_instance(env_config, env, self)
        self._step_count = 0
        self._get_mask = _find_mask_method(self.env)

    def reset(self, seed: int, rows: ObservationRows, row: int) -> Mapping[str, Any]:
        """Reset with `seed`, and return the info."""
        try:
            result = self.env.reset(seed=seed)
        except (TypeError, ValueError) as error:
            self._explain_old_api("reset", error)
            raise
        try:
            observation, info = check_result("reset", result, length=2)
            check_info(info)
            rows.write(row, observation, self._read_mask(info) if rows.has_mask else None)
            rows.check_choices(row)
        except InvalidValueError as error:
            raise self.make_error("reset", error) from None
        return info  # type: ignore[no-any-return]

    def step(self, action: Any, rows: ObservationRows, row: int) -> tuple[float, bool, bool, Mapping[str, Any]]:
        """Return the reward, `terminated`, `truncated` and the info. The usual types cost one comparison each."""
        self._step_count += 1
        try:
            result = self.env.step(action)
        except (TypeError, ValueError) as error:
            self._explain_old_api("step", error)
            raise
        try:
            if type(result) is not tuple or len(result) != 5:
                check_result("step", result, length=5)
            observation, reward, terminated, truncated, info = result
            reward = float(reward) if isinstance(reward, float) else _convert_reward(reward)
            if type(terminated) is not bool:
                terminated = _convert_flag("terminated", terminated)
            if type(truncated) is not bool:
                truncated = _convert_flag("truncated", truncated)
            if type(info) is not dict:
                check_info(info)
            if terminated or truncated:
                rows.write(row, observation, self._read_final_mask(info, rows, terminated))
                rows.check_choices(row)  # The collector checks the others, but finds this row already reset.
            else:
                rows.write(row, observation, self._read_mask(info) if rows.has_mask else None)
        except InvalidValueError as error:
            raise self.make_error("step", error) from None
        return reward, terminated, truncated, info

    def find_mask_source(self, info: Mapping[str, Any]) -> str | None:
        if info.get(ACTION_MASK) is not None:
            return f"info[{ACTION_MASK!r}]"
        return f"{MASK_METHOD}()" if self._get_mask else None

    def make_error(self, method: str, error: InvalidValueError) -> ZooError:
        return error.explain(method, self._name, self._step_count)

    @runs_user_code
    def close(self) -> None:
        release_instance(self.env, self)
        self.env.close()

    def _read_mask(self, info: Mapping[str, Any]) -> Any:
        mask = info.get(ACTION_MASK)
        return self._get_mask() if mask is None and self._get_mask else mask

    def _read_final_mask(self, info: Mapping[str, Any], rows: ObservationRows, terminated: bool) -> Any:
        """No action follows, so the mask may be absent or empty. Only a truncated step's is used, to bootstrap."""
        if not rows.has_mask:
            return None
        mask = info.get(ACTION_MASK) if terminated else self._read_mask(info)
        allows_any = any(map(np.any, mask if isinstance(mask, tuple) else [mask]))
        return mask if allows_any else np.ones(rows.leaves[-1].shape, np.int8)

    def _explain_old_api(self, method: str, error: Exception) -> None:
        """Raise a `ZooError` if `error` comes from the old Gym signature or return value, not from the user's logic."""
        message = str(error)
        if method == "reset" and RESET_SIGNATURE_ERROR.search(message):
            raise ZooError(
                f"{self._name}: {message.rstrip('.')} at step {self._step_count:,}. "
                f"Define it as reset(self, *, seed=None, options=None), returning {RETURN_VALUES['reset']}."
            ) from None
        # A wrapper, such as TimeLimit, unpacks the result before it can be checked here.
        *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
        is_wrapper = isinstance(frame.f_locals.get("self"), gym.Wrapper)
        line = linecache.getline(frame.f_code.co_filename, line_number)
        if is_wrapper and "unpack" in message and f".{method}(" in line:
            actual = f"a result that {type(frame.f_locals['self']).__name__} can't read ({message})"
            raise self.make_error(method, InvalidValueError(actual, _describe_return_value(method))) from None


def _find_mask_method(env: Env) -> Callable[[], Any] | None:
    method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
    return method if callable(method) else None


def _describe_return_value(method: str) -> str:
    return f"It must return {RETURN_VALUES[method]}."


def check_result(method: str, result: Any, length: int) -> Any:
    if not isinstance(result, tuple | list):
        raise InvalidValueError(describe_value(result), _describe_return_value(method))
    if len(result) != length:
        raise InvalidValueError(f"{len(result)} values", _describe_return_value(method))
    return result


def check_info(info: Any) -> None:
    if not isinstance(info, Mapping):
        raise InvalidValueError(f"info={describe_value(info)}", "info must be a dict, such as {}, and come last.")


def _unwrap_scalar(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array or tensor of one element. Other values are unchanged."""
    try:
        return value.item() if hasattr(value, "item") else value
    except RuntimeError, ValueError:
        return None


def _convert_reward(reward: Any) -> float:
    number = _unwrap_scalar(reward)
    if not hasattr(number, "__float__"):
        raise InvalidValueError(f"reward={describe_value(reward)}", "reward must be one real number.")
    return float(number)


def _convert_flag(name: str, flag: Any) -> bool:
    number = _unwrap_scalar(flag)
    if number not in (False, True):
        raise InvalidValueError(f"{name}={describe_value(flag)}", f"{name} must be one bool.")
    return bool(number)
