"""The batches that an update receives, and how they are read from the buffer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from zoo.data.buffer import Buffer, GatherFrames
from zoo.nn.encoders import Observation
from zoo.utils.arrays import AnyArray, get_namespace, take_rows

EXTRA = "extra"
"""The section of the buffer's records that holds `Choice.extras`."""

TensorFunction = Callable[[dict[str, Tensor]], dict[str, Tensor]]
Arrays = dict[str, AnyArray]
"""A raw batch under flat names: `obs.goal`, `next.obs.goal`, `action`, `reward` and so on."""


class Transitions(NamedTuple):
    """Independent steps from replay, each tensor shaped `[batch, ...]`.

    The target is `reward + discount * value(next_obs)`. Over n steps, `reward` is their discounted sum
    and `discount` is gamma to the n; it is 0 after a termination, and not after a time limit.

    Args:
        obs: The normalised observation, each tensor `[batch, ...]`.
        action: The normalised action, `[batch, action_size]`.
        reward: The scaled n-step reward, `[batch]`.
        next_obs: The observation after the last summed step, shaped as `obs`.
        discount: The factor on the value of `next_obs`, `[batch]`.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    next_obs: Observation
    discount: Tensor


class Rollout(NamedTuple):
    """Consecutive steps, each tensor shaped `[time, n_envs, ...]`.

    Args:
        obs: The normalised observation, each tensor `[time, n_envs, ...]`.
        action: The normalised action, `[time, n_envs, action_size]`.
        reward: The scaled reward, `[time, n_envs]`.
        next_obs: The next observation, shaped as `obs`; the final observation where `ended`.
        terminated: Booleans, `[time, n_envs]`: the episode terminated, so no value is bootstrapped.
        ended: Booleans, `[time, n_envs]`: the episode terminated or was truncated, or the step is padding.
        valid: Booleans, `[time, n_envs]`: False for padding, which repeats a real step. It replaces the filler steps
            of next-step autoreset too.
        extras: The `Choice.extras` recorded with each action, each `[time, n_envs, ...]`.
        bootstrap_index: For `compute_next_values`: the flat positions of the truncated steps and the last ones.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    next_obs: Observation
    terminated: Tensor
    ended: Tensor
    valid: Tensor
    extras: dict[str, Tensor]
    bootstrap_index: Tensor | None = None

    def compute_next_values(self, critic: Callable[[Observation], Tensor], values: Tensor) -> Tensor:
        """Return `critic(next_obs)`, `[time, n_envs]`, except that it is arbitrary after a termination and in padding.

        Most next observations are the following step's `obs`, so a large rollout does not encode them again.

        Args:
            critic: Maps an observation with any leading axes to one value each.
            values: The result of `critic(obs)`.
        """
        if (index := self.bootstrap_index) is None:
            return critic(self.next_obs)
        bootstrap_values = critic({name: each.flatten(0, 1)[index] for name, each in self.next_obs.items()})
        return values.roll(-1, 0).flatten().index_copy(0, index, bootstrap_values).view(values.shape)


class Minibatch(NamedTuple):
    """Shuffled steps of a rollout.

    Args:
        obs: The normalised observation, each tensor `[batch, ...]`.
        action: The normalised action, `[batch, action_size]`.
        extras: `Choice.extras` and the results of `Learner.prepare`, each `[batch, ...]`.
    """

    obs: Observation
    action: Tensor
    extras: dict[str, Tensor]


def read_transitions(
    buffer: Buffer, index: AnyArray, gamma: float, n_step: int = 1, gather: GatherFrames | None = None
) -> Arrays:
    """Read n-step transitions from the positions `index`. Each stops at an episode's end and at the newest step."""
    last = index = buffer.replace_fillers(index)
    reward, discount = take_rows(buffer.reward, index), np.float32(gamma)
    for _ in range(n_step - 1):
        following, where = take_rows(buffer.next_slot, last), get_namespace(index).where
        newest_row = int(buffer.index(buffer.time, 0)) // buffer.n_envs
        continues = (following < buffer.size) & (following // buffer.n_envs != newest_row)
        last = where(continues, following, last)
        reward += continues * discount * take_rows(buffer.reward, last)
        discount = where(continues, discount * np.float32(gamma), discount)
    return _read_observation_pairs(buffer, index, last, gather) | {
        "action": take_rows(buffer.records["action"], index),
        "reward": reward,
        "discount": ~take_rows(buffer.terminated, last) * discount,
    }


def read_rollout(
    buffer: Buffer, index: AnyArray, valid: AnyArray | None = None, gather: GatherFrames | None = None
) -> Arrays:
    """Read the steps at `index`, shaped `[time, n_envs]`. Where `valid` is False, it may be any step that is held."""
    if valid is None:
        valid = index >= 0 if buffer.valid is None else take_rows(buffer.valid, index)
    index = buffer.replace_fillers(index)
    return _read_observation_pairs(buffer, index, index, gather) | {
        "reward": take_rows(buffer.reward, index),
        "terminated": take_rows(buffer.terminated, index),
        "ended": buffer.ended(index) | ~valid,
        "valid": valid,
        **{name: take_rows(values, index) for name, values in buffer.records.items()},
    }


def _read_observation_pairs(buffer: Buffer, first: AnyArray, last: AnyArray, gather: GatherFrames | None) -> Arrays:
    arrays = buffer.read_observations(first, gather)
    for name, frames in buffer.read_next_observations(last, gather).items():
        arrays[f"next.{name}"] = frames
    return arrays
