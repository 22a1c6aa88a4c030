"""Defaults that follow the size of a run. A short run implies costly steps, and a long run cheap ones."""

from typing import NamedTuple

MAX_SHORT_RUN_STEPS, LONG_RUN_ENV_COUNT = 100_000, 8
# Replay makes one update for each step at first, then a fixed number, then one in four steps, then a fixed number.
SHORT_RUN_UPDATES, LONG_RUN_UPDATES_PER_STEP, MAX_UPDATES = 30_000, 0.25, 500_000
MIN_WARMUP_STEPS, MAX_WARMUP_STEPS = 1000, 15_000


class RunSize(NamedTuple):
    """The argument of a function in `Settings.defaults`. Each `choose_` method is such a function.

    Args:
        steps: The run's length in environment steps.
        n_envs: The number of environments. It is 1 in the call that chooses it.
    """

    steps: int
    n_envs: int

    @property
    def is_long(self) -> bool:
        """Whether the run has over 100,000 steps."""
        return self.steps > MAX_SHORT_RUN_STEPS

    def choose_env_count(self) -> int:
        """Return 1, or for a long run 8, which share the overhead of acting."""
        return LONG_RUN_ENV_COUNT if self.is_long else 1

    def choose_updates_per_step(self) -> float:
        """Return 1 up to 30,000 steps, 0.25 from 120,000 to 2 million, and elsewhere what keeps the total fixed."""
        ratio = min(max(SHORT_RUN_UPDATES / self.steps, LONG_RUN_UPDATES_PER_STEP), 1.0, MAX_UPDATES / self.steps)
        return float(f"{ratio:.3g}")

    def choose_warmup_steps(self) -> int:
        """Return a tenth of the run, from 1,000 to 15,000 steps."""
        return min(max(self.steps // 10, MIN_WARMUP_STEPS), MAX_WARMUP_STEPS)
