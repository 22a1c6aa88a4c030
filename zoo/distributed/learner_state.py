"""A learner with its statistics, and the snapshots of it that are sent between processes."""

import numpy as np
import torch
from torch import Tensor

from zoo.data.batches import Arrays
from zoo.distributed.local import WindowLearner
from zoo.learner.optimizers import synchronize_targets
from zoo.nn.task import Task
from zoo.training.plan import Plan
from zoo.utils.state import nested


class LearnerState:
    """A snapshot holds all that learning has changed, apart from replay: weights, optimisers and statistics."""

    def __init__(self, plan: Plan, task: Task) -> None:
        learner, self.policy = plan.make_learner(task)
        assert isinstance(learner, WindowLearner)
        self.learner, self.statistics = learner, plan.make_statistics(self.policy, n_envs=1)
        # The other statistics are read positions in one process's buffer.
        moments = {name: array for name, array in self.statistics.get_arrays().items() if "." in name}
        self._tensors: dict[str, Tensor] = {
            **nested("learner", learner.state_dict()),
            **nested("scaling", self.statistics.state_dict()),
            **nested("moments", {name: torch.from_numpy(array) for name, array in moments.items()}),
        }
        self._acting_prefixes = ("scaling.preprocessor.", *(f"learner.{name}." for name in learner.acting_modules))

    def create_snapshot(self) -> Arrays:
        return {name: np.array(tensor.numpy(force=True)) for name, tensor in self._tensors.items()}

    def load(self, arrays: Arrays) -> None:
        """Load a snapshot, or any subset of its arrays."""
        for name, array in arrays.items():
            self._tensors[name].copy_(torch.tensor(array))
        self.learner.update_counter.updates = int(self.learner.updates)

    def inherit(self, snapshot: Arrays) -> None:
        """Load another learner's snapshot, and synchronise the target networks with it."""
        self.load({name: array for name, array in snapshot.items() if name != "learner.updates"})
        synchronize_targets(self.learner)

    def select_acting_arrays(self, snapshot: Arrays) -> Arrays:
        return {name: array for name, array in snapshot.items() if name.startswith(self._acting_prefixes)}

    def get_weight_names(self) -> list[str]:
        """Return the names of the snapshot's arrays that are parameters."""
        return [f"learner.{name}" for name, _ in self.learner.named_parameters(remove_duplicate=False)]
