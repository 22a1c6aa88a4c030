"""What tuning optimises: the final return, or the time to reach a goal."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from zoo.training.run import Run

# Longer than any run, so that a trial which misses the goal ranks below every trial that reaches it.
MISS_PENALTY_SECONDS = 1e9


@dataclass(frozen=True)
class Objective:
    goal: float | None

    @property
    def direction(self) -> Literal["maximize", "minimize"]:
        return "maximize" if self.goal is None else "minimize"

    def compute_value(self, runs: Sequence[Run]) -> float | None:
        """Return the mean return, or the mean seconds to the goal. Misses rank by count, then by shortfall."""
        returns = [run.score.mean_return if run.score else run.recent_return for run in runs]
        measured = [value for value in returns if value is not None]
        if not runs or len(measured) < len(runs):
            return None
        if self.goal is None:
            return fmean(measured)
        if misses := [value for run, value in zip(runs, measured, strict=True) if not run.reached_goal]:
            return MISS_PENALTY_SECONDS * len(misses) + fmean([max(self.goal - value, 0) for value in misses])
        return fmean(run.seconds for run in runs)

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self.goal is None else value < other

    def format_value(self, value: float) -> str:
        if self.goal is None:
            return f"return {value:.1f}" if abs(value) >= 10 else f"return {value:.3g}"
        if misses := int(value // MISS_PENALTY_SECONDS):
            return f"missed the goal on {misses} seed{'s' * (misses > 1)}"
        return f"{value:.1f} s to the goal"
