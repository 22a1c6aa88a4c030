"""An actor with its pre- and post-processing: one module for acting, evaluation and export."""

import numpy as np
import torch
from torch import Tensor, nn

from zoo.envs.spaces import ACTION_MASK
from zoo.nn.actors import Actor
from zoo.nn.decoding import ActionDecoder
from zoo.nn.distributions import Distribution
from zoo.nn.encoders import Observation
from zoo.nn.preprocessing import Preprocessor
from zoo.nn.task import Task

FLOAT32_ONLY_DEVICES = {"mps"}

PolicyState = dict[str, Tensor]
"""A policy's frame stacks and recurrent state, each `[n_envs, ...]`, and zero at the start of an episode."""


class Policy(nn.Module):
    """Maps raw observations to actions in the environment's units.

    Args:
        task: The observation and action spaces.
        actor: The network that selects actions.
        normalize: Whether to standardise real-valued observations.
        clip: The limit on a standardised observation.
        is_robust: Whether `observation_scaling` is `robust`.
    """

    _device_marker: Tensor

    def __init__(self, task: Task, actor: Actor, normalize: bool, clip: float, is_robust: bool = False) -> None:
        super().__init__()
        self.task, self.actor = task, actor
        self.preprocessor = Preprocessor(task, normalize, clip, is_robust)
        self.decoder = ActionDecoder(task)
        self._stacked_leaves = [leaf for leaf in task.leaves if task.frame_stack > 1 and leaf.name != ACTION_MASK]
        self.register_buffer("_device_marker", torch.zeros(0), persistent=False)
        self._is_on_cpu = True

    def move_to(self, device: torch.device) -> Policy:
        """Move to `device`. The decoder may need float64, so it stays on the CPU if `device` lacks that dtype."""
        for module in (self.actor, self.preprocessor):
            module.to(device)
        self.decoder.is_pinned_to_cpu = device.type in FLOAT32_ONLY_DEVICES
        self.decoder.to("cpu" if self.decoder.is_pinned_to_cpu else device)
        self._device_marker, self._is_on_cpu = self._device_marker.to(device), device.type == "cpu"
        return self

    @property
    def device(self) -> torch.device:
        return self._device_marker.device

    def make_initial_state(self, batch_size: int, memory_size: int | None = None) -> PolicyState:
        """Return the zero state for `batch_size` environments. `memory_size` defaults to the actor's."""
        state = {
            f"frames.{leaf.name}": np.zeros((batch_size, self.task.frame_stack - 1, *leaf.shape), leaf.stored_dtype)
            for leaf in self._stacked_leaves
        }
        if state:
            state["started"] = np.zeros(batch_size, np.float32)
        if size := self.actor.memory_size if memory_size is None else memory_size:
            state["memory"] = np.zeros((batch_size, size), np.float32)
        return {name: torch.from_numpy(zeros).to(self.device) for name, zeros in state.items()}

    def observe(self, raw: Observation, state: PolicyState) -> tuple[Observation, PolicyState]:
        """Stack and normalise centred observations, and return the next state. An episode's first frame fills the
        stack.
        """
        if not self._stacked_leaves:
            return self.preprocessor.forward(raw), dict(state)
        stacked, next_state = dict(raw), {**state, "started": torch.ones_like(state["started"])}
        for leaf in self._stacked_leaves:
            history = state[f"frames.{leaf.name}"]
            frame = raw[leaf.name].unsqueeze(1).to(history.dtype)
            started = (state["started"] > 0).reshape(-1, *[1] * (history.ndim - 1))
            stacked[leaf.name] = torch.cat([torch.where(started, history, frame), frame], 1)
            next_state[f"frames.{leaf.name}"] = stacked[leaf.name][:, 1:]
        return self.preprocessor.forward(stacked), next_state

    def distribution(self, raw: Observation, state: PolicyState) -> tuple[Distribution, PolicyState]:
        """Return the action distribution and the next state for raw observations shaped `[batch, ...]`."""
        centered = self.preprocessor.center(raw)
        if not self._is_on_cpu:
            centered = {name: tensor.to(self.device) for name, tensor in centered.items()}
        obs, state = self.observe(centered, state)
        if "memory" in state:
            distribution, state["memory"] = self.actor.step(obs, state["memory"])
            return distribution, state
        return self.actor.forward(obs), state

    def forward(self, raw: Observation, state: PolicyState, sample: bool = False) -> tuple[list[Tensor], PolicyState]:
        """Return a tensor for each leaf of the action space, and the next state. Without `sample`, act by the mode."""
        distribution, state = self.distribution(raw, state)
        action = distribution.sample() if sample else distribution.mode()
        if "memory" in state:
            state["memory"] = self.actor.remember(state["memory"], action)
        return self.decoder.forward(action), state
