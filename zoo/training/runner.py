"""The interface between a training loop and the trainer."""

from abc import ABC, abstractmethod
from contextlib import ExitStack

from zoo.envs.episodes import Episode
from zoo.envs.spaces import Array
from zoo.nn.policy import Policy
from zoo.training.plan import Plan
from zoo.utils.state import State


class Runner(ABC):
    """Collects experience and learns from it. The trainer handles evaluation, logs, checkpoints and signals.

    The constructor sets `policy`, and puts whatever must be closed on `resources`.

    Args:
        plan: The resolved run.
        resources: Closed when the run ends.
    """

    policy: Policy
    """The current policy, which is evaluated and saved between calls to `advance`."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        self.plan = plan
        self.step = 0
        """Environment steps taken so far."""

    @abstractmethod
    def start(self, state: State | None) -> None:
        """Start a new run if `state` is None, or resume from what `save` returned."""

    @abstractmethod
    def advance(self) -> list[Episode]:
        """Take a few steps, add them to `step`, and return the episodes that ended. Never exceed the plan's `steps`."""

    @abstractmethod
    def save(self) -> State:
        """Return the arrays and JSON values that `start` needs, apart from the policy and the global random state."""

    def get_critic_arrays(self) -> dict[str, Array]:
        """Return the tensors of the agent's optional critic file, which fine-tuning restores."""
        return {}

    def metrics(self) -> dict[str, float]:
        """Return the latest values to log, which become the `train/` columns of metrics.csv."""
        return {}

    @property
    def is_finished(self) -> bool:
        """Whether one more step of every environment would exceed the plan's `steps`."""
        return self.step + self.plan.settings.n_envs > self.plan.settings.steps

    @property
    def can_save_after_error(self) -> bool:
        """Whether `save` is valid after a stop signal has made `advance` fail, as by ending a simulator's processes."""
        return False

    @property
    def engine_name(self) -> str:
        """The engine in use, which is eager after a compile has been refused."""
        return self.plan.settings.engine
