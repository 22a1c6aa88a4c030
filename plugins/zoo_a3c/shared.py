"""The networks that all of A3C's processes share, and each process's copy of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.plugin import FlatParameters, Learner


class SharedTensors(NamedTuple):
    """Tensors in shared memory. `buffers` are Adam's moments and the normalisation statistics, by name."""

    weights: Tensor
    buffers: dict[str, Tensor]

    @classmethod
    def from_learner(cls, learner: Learner[Any], statistics: nn.Module) -> SharedTensors:
        weights = FlatParameters(list(learner.parameters())).read()
        buffers = get_persistent_buffers(learner) | get_persistent_buffers(statistics)
        return cls(
            _copy_to_shared_memory(weights), {name: _copy_to_shared_memory(buffer) for name, buffer in buffers.items()}
        )


class LocalWeights:
    """A process's own weights, which are constant while it acts and computes a gradient."""

    def __init__(self, learner: Learner[Any], shared: Tensor) -> None:
        self._local, self._shared = FlatParameters(list(learner.parameters())), shared
        self._pulled = torch.empty_like(shared)
        self._pulled_segments = self._pulled.split([len(segment) for segment in self._local.runs])
        self.pull()

    def pull(self) -> None:
        self._pulled.copy_(self._shared)
        for segment, pulled in zip(self._local.runs, self._pulled_segments, strict=True):
            segment.copy_(pulled)

    def push(self) -> None:
        """Apply the local step to the shared weights, on top of other workers' steps, and copy the result back.

        There is no lock: two steps rarely write one element at the same time, and losing one of them is harmless.
        """
        self._shared.add_(self._local.read() - self._pulled)
        self.pull()


def get_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name in state}


def _copy_to_shared_memory(tensor: Tensor) -> Tensor:
    shared: Tensor = tensor.clone().share_memory_()
    return shared
