"""A vector of single environments in this process, for both training and evaluation."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.envs.config import Env, EnvConfig
from zoo.envs.contract import CheckedEnv
from zoo.envs.episodes import Episode, extract_numeric_values
from zoo.envs.observations import ArrayFactory, InvalidValueError, ObservationRows
from zoo.envs.spaces import Array, Layout, Leaf, get_observed_leaves
from zoo.envs.vector.base import Restart, Step, StepFormat
from zoo.envs.vector.episode_state import (
    EnvSlot,
    EpisodeRestoreError,
    can_replay,
    join_env_states,
    restore_episode,
    save_episode,
    split_env_states,
)
from zoo.envs.wrappers import get_time_limit
from zoo.utils.errors import ZooError, runs_user_code
from zoo.utils.seeding import derive_seed
from zoo.utils.state import State, nested, section

logger = logging.getLogger("zoo")


class SyncVectorEnv:
    """Steps environments one after another. `indices` are their indices within the run, which fix their seeds.

    After `reset`, an environment whose episode ends is reset within the same `step`. After `reset_with_seeds`, it is no
    longer stepped. Only index 0 gets `render_mode`. `first_env` is the first instance, if it has been built already.
    """

    is_batched = False

    def __init__(
        self,
        env_config: EnvConfig,
        indices: Sequence[int],
        seed: int,
        action_mask: bool = False,
        render_mode: str | None = None,
        first_env: Env | None = None,
    ) -> None:
        self.env_config, self.seed, self._render_mode = env_config, seed, render_mode
        self.logs_mask_hint, self._autoresets = True, True
        self.slots = [] if first_env is None else [EnvSlot(CheckedEnv(env_config, first_env), indices[0])]
        try:
            self.add_envs(indices[len(self.slots) :])
            first = self.first_env
            self.observation_space, self.action_space = first.observation_space, first.action_space
            leaves = get_observed_leaves(self.observation_space, self.action_space, action_mask)
            self._actions = Layout(self.action_space, "action")
        except BaseException:
            self.close()
            raise
        self.step_format = StepFormat(get_time_limit(first))
        self._records_actions = can_replay(first)
        self._episodes: list[Episode] = []
        self.use_arrays(ObservationRows(leaves, len(self.slots)))

    @property
    def first_env(self) -> Env:
        return self.slots[0].env

    def add_envs(self, indices: Sequence[int]) -> None:
        """Build one environment for each index. Call `reset_with_seeds` before the next `step`."""
        for index in indices:
            env = self.env_config.make(None if index else self._render_mode)
            self.slots.append(EnvSlot(CheckedEnv(self.env_config, env), index))

    def use_arrays(self, rows: ObservationRows, step: Step | None = None) -> None:
        """Write observations into `rows` from now on, and the other results into the arrays of `step`."""
        self.rows, self._has_ended = rows, False
        self._step_with_ends = step or allocate_step(rows.leaves, len(rows))
        self._step_without_ends = self._step_with_ends._replace(may_end=False)
        self.active_rows = dict(enumerate(self.slots[: len(rows)]))
        """The slots that `step` advances, by row."""

    @runs_user_code
    def reset_with_seeds(self, seeds: Sequence[int], leaves: Sequence[Leaf]) -> None:
        """Start one episode for each seed in the first `len(seeds)` environments, and disable autoreset.

        `rows` is reallocated with `leaves` and one row per seed. A row leaves `active_rows` when its episode ends.
        """
        self.use_arrays(ObservationRows(leaves, len(seeds)))
        self._autoresets = False
        for row, slot in self.active_rows.items():
            slot.total_reward, slot.length, slot.actions, slot.index = 0.0, 0, None, row
            slot.checked_env.reset(seeds[row], self.rows, row)

    def reset(self) -> None:
        mask_source = self.start_episodes()
        if mask_source and self.logs_mask_hint:
            log_mask_hint(self.env_config, mask_source)

    def start_episodes(self) -> str | None:
        """Reset every row. Returns the source of an action mask that the run ignores, if there is one."""
        infos = [self.start_episode(row) for row in range(len(self.slots))]
        if self.rows.has_mask or not any(leaf.is_choice for leaf in self._actions.leaves):
            return None
        return self.slots[0].checked_env.find_mask_source(infos[0])

    @runs_user_code
    def step(self, actions: Sequence[Array]) -> Step:
        step, action_rows = self._step_with_ends, self._actions.unbatch(actions)
        if self._has_ended:
            step.terminated[:] = step.ended[:] = self._has_ended = False
        for row, slot in self.active_rows.items():
            action = action_rows[row]
            reward, terminated, truncated, slot.info = slot.checked_env.step(action, self.rows, row)
            step.reward[row] = reward
            slot.total_reward += reward
            slot.length += 1
            if slot.actions is not None:
                slot.record_action(action)
            if terminated or truncated:
                step.terminated[row], step.ended[row], self._has_ended = terminated, True, True
                self._end_episode(row)
        return step if self._has_ended else self._step_without_ends

    def pop_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def describe_episode(self, row: int) -> Episode:
        """Return the record of the row's episode so far."""
        slot = self.slots[row]
        return Episode(slot.total_reward, slot.length, extract_numeric_values(slot.info), slot.index)

    def make_error(self, row: int, method: str, error: InvalidValueError) -> ZooError:
        return self.slots[row].checked_env.make_error(method, error)

    @runs_user_code
    def start_episode(self, row: int) -> Mapping[str, Any]:
        slot = self.slots[row]
        if self.env_config.retains_episode_state and slot.env.render_mode is None:
            slot.checked_env.close()
            slot.checked_env = CheckedEnv(self.env_config, self.env_config.make())
        slot.total_reward, slot.length, slot.actions = 0.0, 0, [] if self._records_actions else None
        return slot.checked_env.reset(derive_episode_seed(self.seed, slot.index, slot.episode_count), self.rows, row)

    def state_dict(self) -> State:
        return join_env_states(self.save_episodes())

    def load_state_dict(self, state: State) -> Restart | None:
        return make_restart(self.restore_episodes(split_env_states(state, len(self.slots))))

    @runs_user_code
    def save_episodes(self) -> list[State]:
        names = [leaf.name for leaf in self.rows.leaves]
        return [
            save_episode(slot) | nested("observation", dict(zip(names, self.rows.copy_row(row), strict=True)))
            for row, slot in enumerate(self.slots)
        ]

    @runs_user_code
    def restore_episodes(self, states: Sequence[State]) -> list[str | None]:
        """Return, for each row, None or the reason why a new episode was started."""
        reasons: list[str | None] = []
        for row, (slot, state) in enumerate(zip(self.slots, states, strict=True)):
            slot.episode_count = state["episodes"]
            self.start_episode(row)
            try:
                restore_episode(slot, state, self.rows, row, section("observation", state))
                reasons.append(None)
            except EpisodeRestoreError as error:
                slot.episode_count += 1
                self.start_episode(row)
                reasons.append(str(error))
        return reasons

    def close(self) -> None:
        for slot in self.slots:
            slot.checked_env.close()

    def _end_episode(self, row: int) -> None:
        self._episodes.append(self.describe_episode(row))
        self.slots[row].episode_count += 1
        for final, array in zip(self._step_with_ends.final_observation, self.rows.arrays, strict=True):
            final[row] = array[row]
        if self._autoresets:
            self.start_episode(row)
        else:
            self.active_rows = self.active_rows.copy()  # `step` is iterating over the previous one.
            del self.active_rows[row]


def allocate_step(leaves: Sequence[Leaf], env_count: int, zeros: ArrayFactory = np.zeros) -> Step:
    """Return a `Step` whose arrays come from `zeros(shape, dtype)`."""
    reward, terminated, ended = (zeros((env_count,), dtype) for dtype in (np.float64, np.bool_, np.bool_))
    return Step(reward, terminated, ended, [zeros((env_count, *leaf.shape), leaf.dtype) for leaf in leaves])


def derive_episode_seed(seed: int, env_index: int, episode_count: int) -> int:
    # Many simulators take only seeds that fit a signed 32-bit integer.
    return derive_seed(seed, "episode", env_index, episode_count, bits=31)


def make_restart(reasons: Sequence[str | None]) -> Restart | None:
    rows = np.array([reason is not None for reason in reasons])
    return next((Restart(reason, rows) for reason in reasons if reason), None)


def log_mask_hint(env_config: EnvConfig, mask_source: str) -> None:
    message = "%s offers a mask in %s, which is ignored. To use it, set action_mask=true."
    logger.warning(message, env_config.name, mask_source)
