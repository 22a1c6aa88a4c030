"""The adapter for a `gymnasium.vector.VectorEnv` of NumPy arrays or torch tensors, in any autoreset mode."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from zoo.envs.batched_env import (
    BatchedEnv,
    FirstEnvView,
    close_batched_env,
    find_mask_method,
    get_autoreset_mode,
    get_batched_time_limit,
)
from zoo.envs.config import EnvConfig
from zoo.envs.contract import MASK_METHOD, check_info, check_result, claim_instance, release_instance
from zoo.envs.episodes import Episode
from zoo.envs.observations import InvalidValueError, ObservationRows
from zoo.envs.spaces import ACTION_MASK, Layout, Leaf, get_observed_leaves
from zoo.envs.vector.base import Restart, Step, StepFormat
from zoo.envs.vector.batch_reader import BatchReader, find_final_observations, find_tensor_device
from zoo.envs.vector.episode_state import has_state_methods, load_layers, save_layers
from zoo.envs.vector.episode_tracker import EpisodeTracker
from zoo.envs.vector.sync import log_mask_hint
from zoo.utils.arrays import AnyArray, assign, copy_array, expand_mask, get_namespace, is_tensor, to_device, to_numpy
from zoo.utils.errors import ZooError, runs_user_code
from zoo.utils.seeding import derive_seed
from zoo.utils.state import State, nested, section

if TYPE_CHECKING:
    import torch


class BatchedVectorEnv:
    """Owns `env`. Its steps are NumPy arrays, or after `use_device` tensors that `step` never reads on the host.

    The constructor resets `env`, since only an observation shows `tensor_device`: the device of its tensors, or None.
    """

    is_batched = True

    def __init__(self, env_config: EnvConfig, env: BatchedEnv, seed: int, action_mask: bool = False) -> None:
        self.env_config, self.env, self.seed, self.logs_mask_hint = env_config, env, seed, True
        claim_instance(env_config, env, self)
        try:
            self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
            self._actions = Layout(self.action_space, "action")
            self._mode, self._get_mask = get_autoreset_mode(env, env_config.name), find_mask_method(env, MASK_METHOD)
            self._step_count = self._reset_count = 0
            leaves = get_observed_leaves(self.observation_space, self.action_space, action_mask)
            self._first_result = self._reset_env(self._derive_reset_seed())
        except BaseException:
            self.close()
            raise
        self.tensor_device = find_tensor_device(self._first_result[0], leaves[0])
        self.first_env = FirstEnvView(env)
        self.active_rows: set[int] = set()
        """After `reset_with_seeds`, the rows whose first episode has not ended."""
        self._is_evaluating = False
        self._allocate(leaves, None)

    @property
    def saves_state(self) -> bool:
        return has_state_methods(self.env.unwrapped)

    def use_device(self, device: torch.device) -> None:
        """Give tensors on `device` from now on. Call it before `reset`."""
        self._allocate(self.rows.leaves, device)

    def reset(self) -> None:
        observation, info = self._first_result
        self._start_episodes(observation, info)
        if self.logs_mask_hint and not self.rows.has_mask and any(leaf.is_choice for leaf in self._actions.leaves):
            if info.get(ACTION_MASK) is not None:
                log_mask_hint(self.env_config, f"info[{ACTION_MASK!r}]")
            elif self._get_mask:
                log_mask_hint(self.env_config, f"{MASK_METHOD}()")

    def reset_with_seeds(self, seeds: Sequence[int], leaves: Sequence[Leaf]) -> None:
        """Reset with the first of the consecutive `seeds`. Only one episode in each of their rows is reported."""
        self._allocate(leaves, None)
        self.active_rows, self._is_evaluating = set(range(len(seeds))), True
        self._start_episodes(*self._reset_env(seeds[0]))

    @runs_user_code
    def step(self, actions: Sequence[AnyArray]) -> Step:
        self._step_count += 1
        result = self.env.step(self._actions.nest([to_device(array, self.tensor_device) for array in actions]))
        with self._explain_errors("step"):
            observation, reward, terminated, truncated, info = check_result("step", result, length=5)
            check_info(info)
            step = self._read_flags(reward, terminated, truncated)
            is_same_step = self._mode is AutoresetMode.SAME_STEP
            self._read_observations(observation, info, None if is_same_step else step.ended)
            final_info = info.get("final_info") if is_same_step else None
            self._info: Mapping[str, Any] = final_info if isinstance(final_info, Mapping) else info
            self._tracker.add(step, self._reader.read_numeric_info(self._info) if step.may_end else {})
            if is_same_step and step.may_end:
                self._read_final_observations(info, step)
        if self._mode is AutoresetMode.DISABLED and step.may_end:
            self._reset_rows(step.ended)
        return step

    def pop_episodes(self) -> list[Episode]:
        episodes = self._tracker.pop_episodes()
        if self._is_evaluating:
            episodes = [episode for episode in episodes if episode.env_index in self.active_rows]
            self.active_rows -= {episode.env_index for episode in episodes}
        elif self._lacks_final_observation is not None and self._lacks_final_observation.any():
            raise ZooError(
                f"{self.env_config.name} reached a time limit under same-step autoreset, and gave no final observation "
                "to bootstrap from. Return it in info['final_obs'], as Isaac Lab does with compute_final_obs=True."
            )
        return episodes

    def describe_episode(self, row: int) -> Episode:
        return self._tracker.describe_episode(row, self._reader.read_numeric_info(self._info))

    def make_error(self, row: int, method: str, error: InvalidValueError) -> ZooError:
        return error.explain(method, self.env_config.name, self._step_count)

    @runs_user_code
    def state_dict(self) -> State:
        if not self.saves_state:
            return {"batched.resets": self._reset_count}
        layer_state = save_layers(self.env)
        arrays = {name: to_numpy(value) for name, value in layer_state.items() if is_tensor(value)}
        state = {"resets": self._reset_count, "tensor_names": list(arrays), **nested("layers", layer_state | arrays)}
        return nested("batched", state | {name: to_numpy(array) for name, array in self._get_arrays().items()})

    @runs_user_code
    def load_state_dict(self, state: State) -> Restart | None:
        state = section("batched", state)
        self._reset_count = state["resets"]
        if not ("tensor_names" in state and self.saves_state):
            self._reset_count += 1
            self._start_episodes(*self._reset_env(self._derive_reset_seed()))
            return Restart("the vector environment has no save_state and load_state", np.ones(len(self.rows), np.bool_))
        layer_state = section("layers", state)
        if state["tensor_names"]:
            device = self.tensor_device or import_module("torch").device("cpu")
            layer_state |= {name: to_device(layer_state[name], device) for name in state["tensor_names"]}
        load_layers(self.env, layer_state)
        for name, array in self._get_arrays().items():
            assign(array, state[name])
        return None

    @runs_user_code
    def close(self) -> None:
        release_instance(self.env, self)
        if not self.env_config.is_instance:  # The caller of `zoo.train` owns an instance.
            close_batched_env(self.env)

    def _allocate(self, leaves: Sequence[Leaf], device: torch.device | None) -> None:
        count, has_fillers = self.env.num_envs, self._mode is AutoresetMode.NEXT_STEP
        self.step_format = StepFormat(get_batched_time_limit(self.env), has_fillers, device)
        self._reader = reader = BatchReader(leaves, count, device)
        self.rows = ObservationRows(leaves, count, reader.make_zeros)
        # Under next-step autoreset, the rows themselves hold the final observations.
        self._finals = self.rows.arrays if has_fillers else ObservationRows(leaves, count, reader.make_zeros).arrays
        self._tracker = EpisodeTracker(reader.make_zeros((count,), np.float64), reader.make_zeros((count,), np.int64))
        self._previously_ended = reader.make_zeros((count,), np.bool_)
        self._lacks_final_observation: AnyArray | None = None

    def _get_arrays(self) -> dict[str, AnyArray]:
        observations = {leaf.name: array for leaf, array in zip(self.rows.leaves, self.rows.arrays, strict=True)}
        totals = {"returns": self._tracker.returns, "lengths": self._tracker.lengths}
        return totals | {"ended": self._previously_ended} | nested("observation", observations)

    def _derive_reset_seed(self) -> int:
        # Gymnasium adds each environment's index, and the sum must fit a signed 32-bit integer.
        return derive_seed(self.seed, "batched reset", self._reset_count, bits=30)

    @runs_user_code
    def _reset_env(self, seed: int | None, **keywords: Any) -> tuple[Any, Mapping[str, Any]]:
        result = self.env.reset(seed=seed, **keywords)
        with self._explain_errors("reset"):
            observation, info = check_result("reset", result, length=2)
            check_info(info)
        return observation, info

    def _start_episodes(self, observation: Any, info: Mapping[str, Any]) -> None:
        with self._explain_errors("reset"):
            self._read_observations(observation, info)

    def _read_flags(self, reward: Any, terminated: Any, truncated: Any) -> Step:
        reader = self._reader
        reward = reader.read_column("reward", reward, np.float64)
        terminated = reader.read_column("terminated", terminated, np.bool_)
        ended, valid = terminated | reader.read_column("truncated", truncated, np.bool_), None
        if self.step_format.has_fillers:
            valid = ~self._previously_ended
            reward, terminated, ended = get_namespace(valid).where(valid, reward, 0), terminated & valid, ended & valid
            self._previously_ended = ended
        return Step(reward, terminated, ended, self._finals, valid, reader.device is not None or bool(ended.any()))

    def _read_observations(self, observation: Any, info: Mapping[str, Any], is_final: AnyArray | None = None) -> None:
        """No action follows in the rows marked `is_final`, so their mask may be absent or empty."""
        mask = None
        if self.rows.has_mask:
            mask = self._get_mask() if (mask := info.get(ACTION_MASK)) is None and self._get_mask else mask
            if mask is None and (is_final is None or not is_final.all()):
                expected = f"The setting action_mask needs info[{ACTION_MASK!r}] or an {MASK_METHOD}() method."
                raise InvalidValueError("no mask", expected)
        self._reader.read_observations(self.rows.arrays, observation, mask)
        if self.rows.has_mask and is_final is not None:
            _fill_empty_masks(self.rows.arrays[-1])

    def _read_final_observations(self, info: Mapping[str, Any], step: Step) -> None:
        if (final := find_final_observations(info)) is None:
            # A terminal state needs no observation, so only a truncated row is an error.
            truncated = step.ended & ~step.terminated
            self._lacks_final_observation = (
                truncated if self._lacks_final_observation is None else truncated | self._lacks_final_observation
            )
            self._copy_rows_to_finals()
            return
        self._reader.read_final_observations(
            self._finals, final, None if self._info is info else self._info.get(ACTION_MASK)
        )
        if self.rows.has_mask:
            _fill_empty_masks(self._finals[-1])

    def _reset_rows(self, ended: AnyArray) -> None:
        """Reset the ended rows. Gymnasium refuses an empty `reset_mask`, so this mode reads `ended` on the host."""
        if not ended.any():
            return
        self._copy_rows_to_finals()
        options = {"reset_mask": copy_array(to_device(ended, self.tensor_device))}
        self._start_episodes(*self._reset_env(None, options=options))
        # The info of a partial reset, and so its mask, covers only the rows that were reset.
        for previous, array in zip(self._finals, self.rows.arrays, strict=True):
            array[...] = get_namespace(array).where(expand_mask(ended, array), array, previous)

    def _copy_rows_to_finals(self) -> None:
        for target, array in zip(self._finals, self.rows.arrays, strict=True):
            target[...] = array

    @contextmanager
    def _explain_errors(self, method: str) -> Iterator[None]:
        try:
            yield
        except InvalidValueError as error:
            raise self.make_error(0, method, error) from None


def _fill_empty_masks(masks: AnyArray) -> None:
    masks |= masks.sum(-1)[:, None] == 0
