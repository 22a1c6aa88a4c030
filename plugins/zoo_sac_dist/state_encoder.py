"""Encoding of observations and the recurrent state as the state that all heads take."""

import torch
from torch import Tensor, nn

from zoo.distributed import Window
from zoo.nn import Gru, Observation, Task
from zoo.plugin import ZooError
from zoo_sac_dist import SacDistSettings
from zoo_sac_dist.actions import ActionCodec


class ExtraData(nn.Module):
    """Privileged features, which training may use and the policy may not: leaves, or indices of a single vector."""

    indices: Tensor
    mask: Tensor

    def __init__(self, task: Task, names: tuple[str, ...]) -> None:
        super().__init__()
        leaves, self._frame_stack = task.observations.leaves, task.frame_stack
        self._is_vector = not task.observations.is_nested and len(leaves[0].shape) == 1 and leaves[0].kind == "real"
        keys = {leaf.name.removeprefix("obs."): leaf for leaf in leaves if task.observations.is_nested}
        valid_names = [str(index) for index in range(leaves[0].size)] if self._is_vector and names else list(keys)
        if unknown := [name for name in names if name not in valid_names]:
            choices = (
                f"0 to {valid_names[-1]}" if self._is_vector else ", ".join(valid_names) or "nothing in this space"
            )
            raise ZooError(f"extra_data names {unknown[0]!r}, which the observation lacks. It can name: {choices}.")
        if names and set(names) == set(valid_names):
            raise ZooError("extra_data hides the whole observation. Leave at least one feature for the agent.")
        self.leaves = [] if self._is_vector else [keys[name] for name in dict.fromkeys(names)]
        indices = sorted({int(name) for name in names}) if self._is_vector else []
        self._has_indices = bool(indices)
        self.size = self._frame_stack * (len(indices) + sum(leaf.size for leaf in self.leaves))
        if indices:
            self.register_buffer("indices", torch.tensor(indices), persistent=False)
            self.register_buffer("mask", torch.ones(leaves[0].size).index_fill(0, self.indices, 0), persistent=False)

    def mask_observation(self, obs: Observation) -> Observation:
        """Replace the extra data with zeros, so that an encoder still receives the space that it was built for."""
        if self._has_indices:
            return obs | {"obs": obs["obs"] * self.mask}
        return obs | {leaf.name: torch.zeros_like(obs[leaf.name]) for leaf in self.leaves}

    def read(self, obs: Observation) -> list[Tensor]:
        """Return the extra data of `obs` as tensors shaped `[time, batch, width]`, whose widths sum to `size`."""
        if self._has_indices:
            return [obs["obs"].index_select(-1, self.indices).flatten(2)]
        return [obs[leaf.name].reshape(*obs[leaf.name].shape[:2], -1).float() for leaf in self.leaves]


class StateEncoder(nn.Module):
    """Computes the state: the encoded observation, followed by the GRU's output if there is a GRU.

    The recurrent state, `memory`, is that output followed by the previous action.
    """

    def __init__(self, task: Task, settings: SacDistSettings) -> None:
        super().__init__()
        self.extra_data, self.codec = ExtraData(task, settings.extra_data), ActionCodec(task)
        self.encoder = task.encoder()
        self.size, self.hidden_size = self.encoder.size, settings.state_size
        self.gru = Gru(self.size + self.codec.size, self.hidden_size) if settings.recurrent else None
        # Prediction shapes the encoder, so it needs one with weights.
        self.layer = nn.Linear(self.size, self.hidden_size) if settings.prediction and not self.is_trained else None
        self.memory_size = self.hidden_size + self.codec.size if self.gru else 0
        if self.gru or self.layer:
            self.size += self.hidden_size

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def step(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        features = self._encode_observation(obs)
        if not self.gru:
            return features, memory
        hidden, previous_action = memory[:, : self.hidden_size], memory[:, self.hidden_size :]
        hidden = self.gru.forward(torch.cat([features, previous_action], -1), hidden)
        return torch.cat([features, hidden], -1), torch.cat([hidden, previous_action], -1)

    def remember(self, memory: Tensor, action: Tensor) -> Tensor:
        return torch.cat([memory[:, : self.hidden_size], self.codec.forward(action)], -1) if self.gru else memory

    def compute_states(self, window: Window, burn_in: int, count: int) -> Tensor:
        """Return the first `count` states after burn-in, `[count, batch, size]`. Gradients flow through burn-in."""
        length = burn_in + count
        features = self._encode_observation({name: values[:length] for name, values in window.obs.items()})
        if not self.gru:
            return features
        hidden, stored_action = window.memory[:, : self.hidden_size], window.memory[None, :, self.hidden_size :]
        valid = window.valid[: length - 1]
        previous_action = torch.where(
            valid.unsqueeze(-1), self.codec.forward(window.action[: length - 1]), stored_action
        )
        # In burn-in an observation belongs to the step that starts from it, and afterwards to the step that led to it.
        is_valid = torch.cat([window.valid[: burn_in + 1], valid[burn_in:]])
        outputs = self.gru.unroll(
            torch.cat([features, torch.cat([stored_action, previous_action])], -1), hidden, is_valid
        )
        return torch.cat([features[burn_in:], outputs[burn_in:]], -1)

    def _encode_observation(self, obs: Observation) -> Tensor:
        features = self.encoder.forward(self.extra_data.mask_observation(obs))
        return torch.cat([features, self.layer.forward(features).tanh()], -1) if self.layer else features
