"""Limits on a pretrained actor's steps, so that untrained critics and a small replay buffer don't degrade it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zoo.learner.base import Learner
from zoo.learner.flat_parameters import FlatParameters


class ActorStepSchedule:
    """Scales each update's change to the actor: by 0 for `warmup_updates`, then up to 1 over `ramp_updates`.

    The ramp is quadratic, since Adam's small steps accumulate quickly along an inaccurate critic's gradient. It acts on
    the weights and not on an optimiser, so it works with any learning rule, and it can be traced.
    """

    def __init__(self, learner: Learner[Any], warmup_updates: int, ramp_updates: int) -> None:
        actor, self._updates = learner.actor, learner.updates
        self._weights = FlatParameters([parameter for parameter in actor.parameters() if parameter.requires_grad])
        saved = actor.state_dict()
        self._buffers = [each for name, each in actor.named_buffers() if name in saved and each.is_floating_point()]
        averaged = [] if learner.saved_actor is actor else list(learner.saved_actor.parameters())
        self._averaged_runs = FlatParameters(averaged).runs
        # Tensors, so that other lengths need no recompilation.
        self._warmup_updates, self._ramp_updates = learner.updates.new_tensor([warmup_updates, max(ramp_updates, 1)])

    @contextmanager
    def scale_step(self) -> Iterator[None]:
        """Scale the change that the enclosed update makes to the actor."""
        scaled = [*self._weights.runs, *self._buffers]
        tensors = [*scaled, *self._averaged_runs]
        previous = [tensor.clone() for tensor in tensors]
        yield
        scale = ((self._updates + 1 - self._warmup_updates) / self._ramp_updates).clamp(0, 1).square()
        with torch.no_grad():
            # An average of the actor has taken in the unscaled step, so it is frozen with it.
            scales = [scale] * len(scaled) + [scale.sign()] * len(self._averaged_runs)
            for tensor, previous_tensor, weight in zip(tensors, previous, scales, strict=True):
                tensor.copy_(previous_tensor.lerp(tensor, weight))
