"""The driver's view of its learners and rollout workers."""

from collections import deque
from dataclasses import dataclass, field

from zoo.data.batches import Arrays
from zoo.distributed.roles import Chunk
from zoo.distributed.services import Service
from zoo.utils.state import State


@dataclass(eq=False)
class LearnerHandle:
    """The driver's state for one learner process."""

    index: int
    snapshot: Arrays
    """The latest snapshot that it published or inherited, from which it would restart."""
    version: int
    """Increases with each new snapshot of any learner."""
    service: Service = field(init=False)
    replay: State | None = None
    """The replay state from a checkpoint, until the learner has loaded it."""
    queue: deque[Chunk] = field(default_factory=deque)
    steps: int = 0
    """The number of steps that have been requested from its rollout workers."""
    inherited_snapshot: Arrays | None = None
    """A snapshot from the evolver, to send with the next call."""
    metrics: dict[str, float] = field(default_factory=dict)
    score: float | None = None
    scored_version: int = -1
    scored_episodes: int = 0
    """The number of evaluation episodes in this generation."""


@dataclass(eq=False)
class RolloutWorkerHandle:
    """The driver's state for one rollout worker process."""

    index: int
    service: Service = field(init=False)
    learner: LearnerHandle | None = None
    version: int = -1
    """The version of the weights that it was last sent."""
    requested_steps: int = 0
    """The steps that its current call may take."""


def assign_workers(workers: list[RolloutWorkerHandle], learners: list[LearnerHandle], limit: int | None) -> None:
    """Assign each unassigned worker to the learner with the fewest. If all have `limit`, the worker stays idle."""
    for worker in workers:
        if worker.learner not in learners:
            counts = {learner: len(get_rollout_workers(learner, workers)) for learner in learners}
            least_loaded = min(counts, key=counts.__getitem__)
            worker.learner = least_loaded if limit is None or counts[least_loaded] < limit else None


def get_rollout_workers(learner: LearnerHandle, workers: list[RolloutWorkerHandle]) -> list[RolloutWorkerHandle]:
    return [worker for worker in workers if worker.learner is learner]
