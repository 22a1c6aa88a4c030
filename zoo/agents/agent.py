"""A trained agent, for use from Python."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zoo.envs.observations import read_leaf
from zoo.envs.spaces import ACTION_MASK, Array, Space
from zoo.nn.encoders import Observation
from zoo.nn.policy import PolicyState
from zoo.storage.agent_config import AgentConfig
from zoo.storage.agent_directory import load_policy
from zoo.utils.errors import ZooError
from zoo.utils.torch_state import TorchRng


class Agent:
    """A trained policy that maps an environment's raw observations to its actions. `zoo.load` returns one.

    Args:
        directory: An agent directory, which holds `config.json` and `model.safetensors`.

    Attributes:
        path: The agent directory.
        config: The contents of `config.json`.
        policy: The torch module, including normalisation and action decoding.
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
    """

    def __init__(self, directory: Path) -> None:
        self.path, self.config = directory, AgentConfig.from_directory(directory)
        self.policy = load_policy(directory, self.config)
        for module in self.policy.modules():
            # nn.Module finds a child only after a failed lookup, which costs as much as an operator.
            vars(module).update(module.named_children())
        self._task = self.policy.task
        self.observation_space: Space = self._task.observations.space
        self.action_space: Space = self._task.actions.space
        self._is_stateful = bool(self.policy.make_initial_state(1))
        self._state: PolicyState | None = None
        self._rng = TorchRng(int(np.random.default_rng().integers(2**63)))

    def __repr__(self) -> str:
        return f"<Agent {self.config.algorithm.name} for {self.config.environment.name}>"

    def reset(self, rows: Sequence[int] | Array | None = None, *, seed: int | None = None) -> None:
        """Clear the recurrent state and the stacked frames. Call it at the start of each episode.

        Args:
            rows: Indices of the batch rows to clear. None clears all, and allows a new batch size.
            seed: Seeds the RNG of stochastic actions.
        """
        if rows is None:
            self._state = None
        elif len(rows):
            for tensor in (self._state or {}).values():
                tensor.numpy()[np.asarray(rows)] = 0
        if seed is not None:
            self._rng = TorchRng(seed)

    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Return the action for `observation`, and advance the recurrent state and the stacked frames.

        Args:
            observation: A value of `observation_space`, or a batch with each array shaped `[batch, *shape]`.
            deterministic: Take the distribution's mode if true, and sample from it otherwise.
            action_mask: `info["action_mask"]` or `env.action_masks()`, for an agent that was trained with a mask. Its
                shape is `[choices]` or `[batch, choices]`.

        Returns:
            A value of `action_space`, with a leading batch axis if `observation` has one.
        """
        with torch.inference_mode():
            inputs, batch_size = self._read_observation(observation, action_mask)
            with nullcontext() if deterministic else self._rng:
                tensors, self._state = self.policy.forward(inputs, self._get_state(batch_size), not deterministic)
        actions, layout = [tensor.numpy() for tensor in tensors], self._task.actions
        return layout.unbatch(actions)[0] if batch_size is None else layout.nest(actions)

    def distribution(self, observation: Any, action_mask: Any = None) -> dict[str, Array]:
        """Return the parameters of the action distribution. Unlike `act`, this does not advance any state.

        Args:
            observation: One observation or a batch, as for `act`.
            action_mask: The allowed actions, as for `act`.

        Returns:
            `mean` and `std`, shaped `[continuous dimensions]` and in the environment's units, and `probabilities`,
                shaped `[choices]` for one discrete dimension and `[dimensions, max choices]` for several. A batch adds
                a leading axis.
        """
        with torch.inference_mode():
            inputs, batch_size = self._read_observation(observation, action_mask)
            outputs = self.policy.distribution(inputs, self._get_state(batch_size))[0].describe()
            if "mean" in outputs:
                outputs["mean"], outputs["std"] = self.policy.decoder.rescale(outputs["mean"], outputs["std"])
            if len(self._task.choices) == 1:
                outputs["probabilities"] = outputs["probabilities"][:, 0]
        return {name: (values[0] if batch_size is None else values).numpy() for name, values in outputs.items()}

    def _get_state(self, batch_size: int | None) -> PolicyState:
        if not self._is_stateful:
            return {}
        if self._state is None:
            return self.policy.make_initial_state(1 if batch_size is None else batch_size)
        if (size := len(next(iter(self._state.values())))) != (batch_size or 1):
            raise ZooError(f"This agent tracks {size} episodes, but got {batch_size or 1} observations. Call reset().")
        return self._state

    def _read_observation(self, observation: Any, action_mask: Any) -> tuple[Observation, int | None]:
        """Return a `[batch, *shape]` tensor for each leaf, and the batch size, which is None for one observation."""
        if (action_mask is None) == (self._task.leaves[-1].name == ACTION_MASK):
            raise ZooError(
                "This agent needs a mask: pass action_mask=info['action_mask'], or env.action_masks()."
                if action_mask is None
                else "This agent was trained without the setting action_mask, so it takes no mask."
            )
        inputs = {}
        batch_sizes: set[int | None] = set()
        for leaf in self._task.leaves:
            array = read_leaf(leaf, observation, action_mask)
            is_single = array.shape == leaf.shape
            if not is_single and (array.shape[1:] != leaf.shape or not array.ndim):
                expected = f"This agent takes {leaf.shape}, or a batch of those."
                raise ZooError(f"{leaf.name} has the shape {array.shape}. {expected}")
            batch_sizes.add(None if is_single else len(array))
            array = array[None] if is_single else array
            if leaf.kind == "integer" and not leaf.is_in_range(array):
                raise ZooError(f"{leaf.name} is outside {leaf.space}.")
            # A copy, since torch takes neither read-only nor reversed arrays.
            inputs[leaf.name] = torch.from_numpy(array.copy())
        if len(batch_sizes) > 1:
            raise ZooError("The leaves of this observation have different batch sizes.")
        return inputs, batch_sizes.pop()
