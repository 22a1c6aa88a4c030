"""The current episode of one environment, and how it is saved and restored.

Simulators cannot be pickled. Either the environment saves its own state, or its actions are replayed from the episode's
seed. Replay is never attempted on an environment that might control hardware.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from zoo.envs.config import Env
from zoo.envs.contract import CheckedEnv
from zoo.envs.observations import ObservationRows
from zoo.envs.spaces import Layout
from zoo.envs.wrappers import AnyEnv, iterate_layers
from zoo.utils.errors import ZooError
from zoo.utils.state import State, nested, section

REPLAY_KEY = "zoo_replay"
# Bounds the memory of an episode that never ends.
MAX_RECORDED_ACTIONS = 200_000


@dataclass(slots=True)
class EnvSlot:
    """One environment of a vector, and its current episode. `index` is its index within the run."""

    checked_env: CheckedEnv
    index: int
    episode_count: int = 0
    total_reward: float = 0.0
    length: int = 0
    info: Mapping[str, Any] = field(default_factory=dict)
    """The info of the latest step."""
    actions: list[Any] | None = None
    """The current episode's actions, or None if a resumed run cannot replay them."""

    @property
    def env(self) -> Env:
        return self.checked_env.env

    def record_action(self, action: Any) -> None:
        if self.actions is not None and len(self.actions) < MAX_RECORDED_ACTIONS:
            self.actions.append(action)
        else:
            self.actions = None


class EpisodeRestoreError(Exception):
    """A saved episode cannot be continued. The message gives the reason."""


def can_replay(env: Env) -> bool:
    """Return whether `env` opts in to replay, or only Gymnasium's code receives its actions."""
    if REPLAY_KEY in env.metadata:
        return bool(env.metadata[REPLAY_KEY])
    is_simulator = type(env.unwrapped).__module__.startswith("gymnasium.envs.")
    return is_simulator and all(_has_builtin_action_path(layer) for layer in iterate_layers(env))


def save_episode(slot: EnvSlot) -> State:
    state: State = {"episodes": slot.episode_count, "length": slot.length, "total_reward": slot.total_reward}
    if has_state_methods(slot.env.unwrapped):
        return state | {"method": "own"} | save_layers(slot.env)
    if slot.actions is None:
        return state | {"method": None}
    for leaf in Layout(slot.env.action_space, "action").leaves:
        actions = np.array([leaf.get_value(action) for action in slot.actions], leaf.space.dtype)
        state[leaf.name] = actions.reshape(-1, *leaf.shape)
    return state | {"method": "replay"}


def restore_episode(slot: EnvSlot, state: State, rows: ObservationRows, row: int, observation: State) -> None:
    """Restore `slot`, which has just been reset with the saved episode's seed, or raise `EpisodeRestoreError`."""
    if state["method"] == "own" and has_state_methods(slot.env.unwrapped):
        _load_own_state(slot, state)
        for leaf, array in zip(rows.leaves, rows.arrays, strict=True):
            array[row] = observation[leaf.name]
        return
    if state["length"]:
        if not can_replay(slot.env):
            reason = f"the environment has no save_state and load_state, and no metadata[{REPLAY_KEY!r}] = True"
            raise EpisodeRestoreError(reason)
        if state["method"] != "replay":
            raise EpisodeRestoreError("the open episode's actions were not kept")
        _replay_actions(slot, state, rows, row)
    pairs = [(array, observation[leaf.name]) for leaf, array in zip(rows.leaves, rows.copy_row(row), strict=True)]
    # A format-1 checkpoint holds float32 where the rows are now float64.
    is_equal = all(np.array_equal(actual.astype(saved.dtype), saved) for actual, saved in pairs)
    if not is_equal or slot.total_reward != state["total_reward"]:
        raise EpisodeRestoreError("the episode's seed and actions led to another observation this time")


def has_state_methods(layer: object) -> bool:
    """Return whether an environment, a wrapper or the class of either has `save_state` and `load_state`."""
    layer_class = layer if isinstance(layer, type) else type(layer)
    return hasattr(layer_class, "save_state") and hasattr(layer_class, "load_state")


def save_layers(env: AnyEnv) -> State:
    """Return `np_random`'s state, and the result of `save_state` for each layer of `env` that has one."""
    rng = env.unwrapped.np_random  # Gymnasium's own vectors give a tuple of their sub-environments'.
    state: State = {"random": rng.bit_generator.state if isinstance(rng, np.random.Generator) else None}
    for depth, layer in _get_stateful_layers(env):
        layer_state = layer.save_state()
        try:
            json.dumps([value for value in layer_state.values() if not hasattr(value, "dtype")])
        except (AttributeError, TypeError) as error:
            expected = "a flat dict of arrays and JSON values"
            raise ZooError(f"{type(layer).__name__}.save_state must return {expected}: {error}.") from None
        state |= nested(f"own{depth}", layer_state)
    return state


def load_layers(env: AnyEnv, state: State) -> None:
    if state["random"]:
        env.unwrapped.np_random.bit_generator.state = state["random"]
    for depth, layer in _get_stateful_layers(env):
        layer.load_state(section(f"own{depth}", state))


def join_env_states(states: Sequence[State]) -> State:
    return {f"env.{row}.{key}": value for row, state in enumerate(states) for key, value in state.items()}


def split_env_states(state: State, env_count: int) -> list[State]:
    states: list[State] = [{} for _ in range(env_count)]
    for key, value in section("env", state).items():
        row, _, name = key.partition(".")
        states[int(row)][name] = value
    return states


def _replay_actions(slot: EnvSlot, state: State, rows: ObservationRows, row: int) -> None:
    layout = Layout(slot.env.action_space, "action")
    for action in layout.unbatch([state[leaf.name] for leaf in layout.leaves]):
        reward, terminated, truncated, _ = slot.checked_env.step(action, rows, row)
        if terminated or truncated:
            raise EpisodeRestoreError("the episode's seed and actions led to an earlier end this time")
        slot.total_reward += reward
        slot.length += 1
        slot.record_action(action)


def _load_own_state(slot: EnvSlot, state: State) -> None:
    slot.total_reward, slot.length, slot.actions = state["total_reward"], state["length"], None
    load_layers(slot.env, state)
    for layer in iterate_layers(slot.env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer._elapsed_steps = slot.length


def _get_stateful_layers(env: AnyEnv) -> list[tuple[int, Any]]:
    return list(enumerate(filter(has_state_methods, iterate_layers(env))))


def _has_builtin_action_path(layer: Env) -> bool:
    methods = [getattr(type(layer), name) for name in ("step", "action") if hasattr(type(layer), name)]
    return all(method.__module__.startswith("gymnasium.") for method in methods)
