"""The record of a finished episode."""

import math
import numbers
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

# These words make a key a measurement, such as `steps_to_success`, and not a flag.
MEASUREMENT_WORDS = frozenset({"to", "until", "before", "after", "since", "at", "on", "per", "step", "steps", "time"})


@dataclass(frozen=True)
class Episode:
    """A finished episode.

    Attributes:
        total_reward: The undiscounted return, in the environment's units.
        length: The number of steps.
        info: The finite numeric values in the info of the last step.
        env_index: The index of the training environment. It is 0 in evaluation.
        was_cut: Whether evaluation stopped the episode because the environment has no time limit.
    """

    total_reward: float
    length: int
    info: dict[str, float] = field(default_factory=dict)
    env_index: int = 0
    was_cut: bool = False


def extract_numeric_values(info: Mapping[Any, Any]) -> dict[str, float]:
    values = {}
    for key, value in info.items():
        number = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
        if isinstance(number, numbers.Real) and math.isfinite(number):
            values[CONTROL_CHARACTERS.sub(" ", str(key))[:200]] = float(number)
    return values


def compute_mean_info(episodes: Collection[Episode]) -> dict[str, float]:
    """Average each value over the episodes that report it. An absent success flag counts as failure."""
    values: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for key, value in episode.info.items():
            values[key].append(value)
    return {key: sum(each) / len(episodes if _is_success_flag(key, each) else each) for key, each in values.items()}


def _is_success_flag(key: str, values: Iterable[float]) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key)}
    return "success" in key.lower() and not words & MEASUREMENT_WORDS and all(value in (0, 1) for value in values)
