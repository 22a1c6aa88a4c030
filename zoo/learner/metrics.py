"""The latest scalars that a learner's updates returned, and the check that all of them were finite."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from zoo.utils.errors import DivergedError, ZooError

MAX_DEVICE_METRICS = 1024


class HostMetrics:
    """Reads and checks each scalar at once, which on the CPU costs less than any tensor operator."""

    watched_state: tuple[Tensor, ...] = ()

    def __init__(self) -> None:
        self._values: dict[str, float] = {}

    def record(self, results: Mapping[str, Tensor]) -> None:
        for name, tensor in results.items():
            self._values[name] = _require_finite(name, tensor.item())

    def read(self) -> dict[str, float]:
        return dict(self._values)

    def load(self, values: Mapping[str, float]) -> None:
        self._values = dict(values)


class DeviceMetrics:
    """Keeps the scalars in one tensor on `device`. `record` is traceable, and only `read` waits for the device.

    An element keeps its first non-finite value, so `read` detects one from any earlier update.
    """

    def __init__(self, device: torch.device) -> None:
        # The size is fixed, since a trace holds this tensor before every name is known.
        self._values = torch.zeros(MAX_DEVICE_METRICS, device=device)
        self._indices: dict[str, int] = {}

    @property
    def watched_state(self) -> tuple[Tensor, ...]:
        return (self._values,)

    def record(self, results: Mapping[str, Tensor]) -> None:
        if not results:
            return
        by_index = {self._indices.setdefault(name, len(self._indices)): tensor for name, tensor in results.items()}
        if len(self._indices) > MAX_DEVICE_METRICS:
            raise ZooError(f"update must return at most {MAX_DEVICE_METRICS} metrics, got {len(self._indices)}.")
        old = self._values[: max(by_index) + 1]
        new = [by_index.get(index, value).detach().reshape(()).to(old) for index, value in enumerate(old)]
        old.copy_(torch.where(old.abs() < math.inf, torch.stack(new), old))

    def read(self) -> dict[str, float]:
        values = self._values[: len(self._indices)].tolist()
        return {name: _require_finite(name, value) for name, value in zip(self._indices, values, strict=True)}

    def load(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._values[self._indices.setdefault(name, len(self._indices))] = value


def _require_finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise DivergedError(f"the update's {name} is {value}")
    return value
