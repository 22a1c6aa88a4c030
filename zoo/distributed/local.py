"""Learning from windows of replay in one process."""

import logging
from contextlib import ExitStack

import torch
from torch import Tensor

from zoo.data.samplers.windows import Window as Window
from zoo.distributed.settings import WindowSettings
from zoo.learner.base import Learner
from zoo.nn.task import Task
from zoo.training.loop import Loop
from zoo.training.plan import Plan
from zoo.utils.errors import ZooError, name_option
from zoo.utils.state import State

logger = logging.getLogger("zoo")


class WindowLearner[SettingsT: WindowSettings](Learner[SettingsT]):
    """A `Learner` whose `update` takes a `Window`, in one process or on Ray.

    With a recurrent actor, `explore` and `follow` record its state as the extra `memory`, `[n_envs, memory_size]`.

    Args:
        task: The sizes of the observation and action spaces.
        settings: The algorithm's settings, a subclass of `WindowSettings`.
    """

    acting_modules: tuple[str, ...] = ("actor",)
    """The attributes whose weights `explore` reads. A rollout worker on Ray is sent only these."""

    actor_noise: Tensor
    """The minimum noise that `explore` should use, a scalar. On Ray it differs between rollout workers."""

    def __init__(self, task: Task, settings: SettingsT) -> None:
        super().__init__(task, settings)
        self.register_buffer("actor_noise", torch.zeros(()), persistent=False)


class WindowLoop(Loop):
    """The single-process runner for a `WindowLearner`. It takes the arguments of `Loop`, and warns of Ray settings."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        super().__init__(plan, resources)
        fields = type(plan.settings).model_fields
        if unused := [n for n in ("actors", "learners", "draws") if getattr(plan.settings, n) != fields[n].default]:
            logger.warning(
                "Without %s this run has one process, and ignores: %s.", name_option("ray"), ", ".join(unused)
            )

    def start(self, state: State | None) -> None:
        if state and "population" in state:
            option = name_option("ray", "--ray local or --ray ADDRESS")
            raise ZooError(f"This run was trained on Ray. Resume it with {option}.")
        super().start(state)
