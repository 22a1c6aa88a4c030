"""Checking that each step's actions, rewards and observations are finite and in range."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.data.buffer import Buffer
from zoo.envs.spaces import Array
from zoo.envs.vector.base import Step
from zoo.nn.task import Task
from zoo.utils.arrays import AnyArray, expand_mask
from zoo.utils.errors import DivergedError, ZooError

NON_FINITE_ACTION = "the policy chose a non-finite action"


class StepChecks:
    """A NumPy array is checked at once. For a tensor, the result stays on its device until `raise_pending_error`."""

    def __init__(self, task: Task, buffer: Buffer) -> None:
        self._buffer, self._has_continuous_actions = buffer, bool(task.continuous)
        self._float_indices = [index for index, leaf in enumerate(task.leaves) if leaf.stored_dtype == np.float32]
        self._integer_leaves = [
            (
                index,
                f"an {leaf.name} outside {leaf.space}",
                buffer.to_storage(leaf.start),
                buffer.to_storage(leaf.stop - 1),
            )
            for index, leaf in enumerate(task.leaves)
            if leaf.kind == "integer"
        ]
        self._pending: list[tuple[Tensor, str, int]] = []  # A sum that must be finite, the fault, and its time.

    def check_action(self, action: AnyArray) -> None:
        if self._has_continuous_actions:
            self._check_finite(action, NON_FINITE_ACTION)

    def check_step(self, step: Step, frames: Sequence[AnyArray]) -> None:
        self._check_finite(step.reward, "a non-finite reward")
        self.check_observations(frames)
        if not step.may_end or step.valid is not None:  # With filler steps, `frames` has the final observations.
            return
        # The other rows of a final observation may hold anything.
        if isinstance(step.ended, np.ndarray):
            self.check_observations([array[step.ended] for array in step.final_observation])
            return
        for final, current in zip(step.final_observation, frames, strict=True):
            torch.where(expand_mask(step.ended, final), final, current, out=final)
        self.check_observations(step.final_observation)

    def check_observations(self, frames: Sequence[AnyArray]) -> None:
        for index in self._float_indices:
            self._check_finite(frames[index], "a non-finite observation")
        for index, fault, lowest, highest in self._integer_leaves:
            is_outside = ((frames[index] < lowest) | (frames[index] > highest)).any()
            if isinstance(is_outside, Tensor):
                self._check_finite(torch.where(is_outside, math.nan, 0), fault)
                frames[index].clamp_(lowest, highest)  # An index out of range would crash a GPU before it is reported.
            elif is_outside:
                raise self._make_error(fault, self._buffer.time)

    def raise_pending_error(self) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        for total, (_, fault, time) in zip(torch.stack([each[0] for each in pending]).tolist(), pending, strict=True):
            if not math.isfinite(total):
                raise self._make_error(fault, time)

    def _check_finite(self, array: AnyArray, fault: str) -> None:
        if type(array) is not np.ndarray:
            self._pending.append((array.sum(dtype=torch.float64), fault, self._buffer.time))
        elif not _is_finite(array):
            raise self._make_error(fault, self._buffer.time)

    def _make_error(self, fault: str, time: int) -> ZooError:
        if fault == NON_FINITE_ACTION:
            return DivergedError(fault)
        return ZooError(f"The environment returned {fault} at step {(time + 1) * self._buffer.n_envs:,}.")


def _is_finite(array: Array) -> bool:
    # A sum of squares is the quickest test, but large values overflow it.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
