"""The distributions from which each learner of a population samples its hyperparameters."""

import math
from dataclasses import dataclass
from typing import Any, Literal

PRIOR_SYNTAX = "NAME uniform LOW HIGH, NAME normal MEAN STD LOW HIGH, or NAME choice A B ..."
PARAMETER_COUNTS = {"uniform": 2, "normal": 4}


@dataclass(frozen=True)
class Prior:
    name: str
    kind: Literal["uniform", "normal", "choice"]
    values: tuple[Any, ...]

    @classmethod
    def parse(cls, text: str) -> Prior:
        match text.split():
            case [name, "choice", *options] if options:
                return cls(name, "choice", tuple(options))
            case [name, "uniform" | "normal" as kind, *tokens] if len(tokens) == PARAMETER_COUNTS[kind]:
                numbers = tuple(map(_parse_number, tokens))
                has_valid_std = kind != "normal" or numbers[1] >= 0
                if all(map(math.isfinite, numbers)) and numbers[-2] <= numbers[-1] and has_valid_std:
                    return cls(name, "normal" if kind == "normal" else "uniform", numbers)
        raise ValueError(f"The draw {text!r} should read {PRIOR_SYNTAX}, with LOW at most HIGH")

    @property
    def test_values(self) -> tuple[Any, ...]:
        """Values such that, if all are valid for the setting, every sample is."""
        if self.kind == "choice":
            return self.values
        low, high = self.values[-2:]
        return low, low + (high - low) / math.pi, high  # An integer setting rejects the middle one.


def _parse_number(token: str) -> float:
    try:
        return float(token)
    except ValueError:
        return math.nan
