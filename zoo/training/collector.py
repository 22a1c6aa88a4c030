"""Acting in a vector environment, and storing each step."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.batches import EXTRA, TensorFunction
from zoo.data.buffer import Buffer
from zoo.envs.episodes import Episode
from zoo.envs.vector.base import Step, VectorEnv
from zoo.learner.base import Choice, Learner
from zoo.nn.distributions import FORBIDDEN
from zoo.nn.encoders import Observation
from zoo.nn.policy import Policy
from zoo.training.step_checks import StepChecks
from zoo.utils.arrays import AnyArray, copy_array, expand_mask, make_zeros, take_rows, to_device, to_numpy
from zoo.utils.errors import ZooError
from zoo.utils.state import State, nested, section

# Held actions reach distant states, and so sparse rewards. With dense rewards they do harm: a legged robot overturns
# during warm-up, and converges to an overturned gait.
AUTO_HOLD_STEPS, AUTO_HOLD_WINDOW_STEPS = 10, 32

logger = logging.getLogger("zoo")


class Collector:
    """Steps `envs` with the actions of `learner.explore`, and adds each step to `buffer`.

    `accelerate` compiles acting. `env_rng` is entered around environment code. `explore` replaces the learner's.
    Where the steps are tensors, only `pop_episodes` waits for their device.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Policy,
        buffer: Buffer,
        learner: Learner[Any],
        accelerate: Callable[[TensorFunction], TensorFunction] = lambda function: function,
        env_rng: AbstractContextManager[None] | None = None,
        explore: Callable[[Observation, Tensor], Choice] | None = None,
    ) -> None:
        self.envs, self.policy, self.buffer = envs, policy, buffer
        self.policy_state = policy.make_initial_state(buffer.n_envs, learner.memory_size)
        self._explore, self._follow, self._env_rng = (
            explore or learner.explore,
            learner.follow,
            env_rng or nullcontext(),
        )
        self._reward_clip, self._hold_steps = learner.settings.reward_clip, getattr(learner.settings, "warmup_hold", 1)
        self._device, self._storage = policy.device, envs.step_format.device
        self._no_memory = torch.zeros(buffer.n_envs, 0, device=self._device)
        leaves = policy.task.leaves
        self._float64_leaves = [(index, leaf.name) for index, leaf in enumerate(leaves) if leaf.dtype == np.float64]
        # What is stored and acted on: the environments' own arrays, or centred float32 copies of float64 ones.
        self._frames = self._make_frames(envs.rows.arrays)
        self._final_frames: list[AnyArray] | None = None
        self._raw = {leaf.name: torch.as_tensor(array) for leaf, array in zip(leaves, self._frames, strict=True)}
        # Forcing costs several calls, which a tensor on the CPU needs none of.
        self._to_numpy = Tensor.numpy if self._device.type == "cpu" else to_numpy
        self._origins: dict[str, AnyArray] = {}
        self._checks = StepChecks(policy.task, buffer)
        self._decoded_names = [f"decoded.{leaf.name}" for leaf in policy.task.actions.leaves]
        self._compute_accelerated = accelerate(self._compute_actions)

    def start(self, sets_origins: bool = False) -> None:
        """`sets_origins` is for a new policy, which centres float64 observations on the first one."""
        with self._env_rng:
            self.envs.reset()
        if sets_origins:
            self.policy.preprocessor.set_origins([to_numpy(array[:1]) for array in self.envs.rows.arrays])
        self._start_buffer()

    def step(self, at_random: bool = False) -> Step:
        """Take one step in every environment: the algorithm's choice, or a uniform one during warm-up."""
        return self.apply_actions(self.select_actions(at_random))

    def select_actions(self, at_random: bool = False) -> dict[str, AnyArray]:
        """Return the records to store with the next step, and the actions in the environment's units."""
        outputs = (
            self._compute_actions(self._raw, at_random=True) if at_random else self._compute_accelerated(self._raw)
        )
        records = outputs if self._storage else {name: self._to_numpy(tensor) for name, tensor in outputs.items()}
        self._checks.check_action(records["action"])
        return records

    def apply_actions(self, records: dict[str, AnyArray]) -> Step:
        """Step the environments with the result of `select_actions`, and store the step."""
        # Copies, because an environment may clip its action in place.
        actions = [copy_array(records.pop(name)) for name in self._decoded_names]
        with self._env_rng:
            step = self.envs.step(actions)
        if self._float64_leaves:
            self._center_frames(self._frames, self.envs.rows.arrays)
            if step.may_end:
                self._final_frames = self._final_frames or self._make_frames(step.final_observation)
                self._center_frames(self._final_frames, step.final_observation)
                step = step._replace(final_observation=self._final_frames)
        self._checks.check_step(step, self._frames)
        if limit := self._reward_clip:
            step = step._replace(reward=step.reward.clip(-limit, limit))
        self.buffer.add(records, step, self._frames)
        if self.policy_state and (step.may_end or step.valid is not None):
            self.reset_policy_state(step.ended if step.valid is None else step.ended | ~step.valid)
        return step

    def pop_episodes(self) -> list[Episode]:
        """Return the episodes that have ended since the last call, and raise the error of any invalid step."""
        self._checks.raise_pending_error()
        return self.envs.pop_episodes()

    def state_dict(self) -> State:
        policy_state = {name: tensor.numpy(force=True) for name, tensor in self.policy_state.items()}
        env_state = self.envs.state_dict() | {"is_batched": self.envs.is_batched}
        return env_state | nested("carried", policy_state) | nested("buffer", self.buffer.state_dict())

    def load_state_dict(self, state: State) -> None:
        """Restore the environments, the policy state and the buffer. Call it in place of `start`."""
        self.buffer.load_state_dict(section("buffer", state))
        for name, tensor in self.policy_state.items():
            tensor.copy_(torch.from_numpy(state[f"carried.{name}"]))
        if state.get("is_batched", False) != self.envs.is_batched:
            raise ZooError("The environment has changed between single and vector since training began.")
        with self._env_rng:
            restart = self.envs.load_state_dict(state)
        if restart and self.buffer.time:
            self.buffer.truncate_episodes(restart.rows)
            self.reset_policy_state(restart.rows)
            logger.warning("Starting a new episode, so this differs from an unbroken run: %s.", restart.reason)
        self._start_buffer()

    def reset_policy_state(self, rows: AnyArray) -> None:
        """Zero the state of the environments where `rows`, shaped `[n_envs]`, is True."""
        mask = to_device(rows, self._device)
        for tensor in self.policy_state.values():
            tensor.masked_fill_(expand_mask(mask, tensor), 0)

    def _start_buffer(self) -> None:
        for _, name in self._float64_leaves:
            origin = self.policy.preprocessor.get_origin(name)
            self._origins[name] = 0 if origin is None else to_device(origin, self._storage)
        self._center_frames(self._frames, self.envs.rows.arrays)
        self._checks.check_observations(self._frames)
        self.buffer.start(self._frames)

    def _make_frames(self, arrays: Sequence[AnyArray]) -> list[AnyArray]:
        frames = list(arrays)
        for index, _ in self._float64_leaves:
            frames[index] = make_zeros(tuple(arrays[index].shape), np.float32, self._storage)
        return frames

    def _center_frames(self, frames: Sequence[AnyArray], arrays: Sequence[AnyArray]) -> None:
        """`Preprocessor.center`, in place. In NumPy it costs a tenth as much for each step."""
        for index, name in self._float64_leaves:
            frames[index][...] = arrays[index] - self._origins[name]

    @torch.no_grad()
    def _compute_actions(self, raw: dict[str, Tensor], at_random: bool = False) -> dict[str, Tensor]:
        if self._device.type != "cpu":
            raw = {name: tensor.to(self._device, non_blocking=True) for name, tensor in raw.items()}
        obs, next_state = self.policy.observe(raw, self.policy_state)
        memory = next_state.get("memory", self._no_memory)
        choice = self._follow(obs, memory, self._sample_random_action(obs)) if at_random else self._explore(obs, memory)
        action, next_state["memory"], extras = choice
        # Extras may be views of the memory, which is about to be overwritten.
        outputs = {f"{EXTRA}.{name}": tensor.clone() for name, tensor in (extras or {}).items()}
        for name, tensor in self.policy_state.items():
            tensor.copy_(next_state[name])
        outputs["action"] = action = action.detach()  # It may be a parameter.
        outputs.update(zip(self._decoded_names, self.policy.decoder.forward(action), strict=True))
        return outputs

    def _sample_random_action(self, obs: Observation) -> Tensor:
        task, buffer, n_envs = self.policy.task, self.buffer, self.buffer.n_envs
        columns = []
        if task.continuous:
            columns.append(torch.empty(n_envs, task.continuous, device=self._device).uniform_(-1, 1))
        if task.choices:
            uniform = task.categorical(torch.zeros(n_envs, sum(task.choices), device=self._device), obs)
            columns.append(uniform.sample())
        sampled = torch.cat(columns, 1)
        if self._hold_steps == 1 or not buffer.time:
            return sampled
        start = int(buffer.index(buffer.time - 1, 0))
        previous = to_device(buffer.records["action"][start : start + n_envs], self._device)
        is_repeated = torch.rand(n_envs, device=self._device) * (self._hold_steps or AUTO_HOLD_STEPS) >= 1
        if self._hold_steps is None:
            times = np.arange(max(buffer.oldest_time, buffer.time - AUTO_HOLD_WINDOW_STEPS), buffer.time)
            is_repeated &= to_device(take_rows(buffer.reward, buffer.index_rows(times)) <= 0, self._device).all(0)
        if task.choices:  # The mask may forbid it by now.
            is_repeated &= uniform.log_prob(previous[:, task.continuous :].long()) > FORBIDDEN / 2
        return torch.where(is_repeated[:, None], previous, sampled)
