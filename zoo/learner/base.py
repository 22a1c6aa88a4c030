"""The base class of an algorithm's networks and learning rule."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.config.schedules import Schedule
from zoo.data.batches import Rollout
from zoo.learner.optimizers import Adam, Target
from zoo.nn.actors import Actor
from zoo.nn.encoders import Observation
from zoo.nn.task import Task


class Choice(NamedTuple):
    """The result of `Learner.explore` or `Learner.follow` for one step.

    Args:
        action: The normalised actions, `[n_envs, action_size]`.
        memory: The recurrent state for the next step, `[n_envs, memory_size]`.
        extras: Tensors to store with the actions, each `[n_envs, ...]`. Batches that have `extras` return them.
    """

    action: Tensor
    memory: Tensor
    extras: dict[str, Tensor] | None = None


class Scalars:
    """Holds each float setting and schedule as a scalar tensor, so that a new value needs no recompilation."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._schedules: list[tuple[Callable[[float], object], Schedule]] = []
        for name, value in settings.items():
            if isinstance(value, float | Schedule):
                tensor = torch.tensor(value if isinstance(value, float) else value.start)
                setattr(self, name, tensor)
                if isinstance(value, Schedule) and value.start != value.end:
                    # NumPy's call costs a fifth of torch's, and it is made at every step.
                    self._schedules.append((tensor.numpy().fill if tensor.is_cpu else tensor.fill_, value))

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"There is no float setting or schedule named {name!r}.")

    def advance(self, progress: float) -> None:
        """Set each schedule to its value at `progress`, the completed fraction of the run."""
        for fill, schedule in self._schedules:
            fill(schedule.at(progress))


class UpdateCounter:
    """Counts completed updates, and records the periods passed to `Learner.every`."""

    def __init__(self) -> None:
        self._updates = 0
        self.periods: dict[int, None] = {}
        """An ordered set of the periods passed to `is_due` since the engine last cleared it."""
        self.reads = 0
        """Counts reads of `updates`, so that the side-effect check rejects a function that depends on it."""

    @property
    def updates(self) -> int:
        self.reads += 1
        return self._updates

    @updates.setter
    def updates(self, count: int) -> None:
        self._updates = count

    @property
    def watched_state(self) -> tuple[int]:
        """The state that the side-effect check compares. It omits `periods`, which the engine tracks."""
        return (self.reads,)

    def is_due(self, period: int) -> bool:
        self.periods[period] = None
        return (self._updates + 1) % period == 0

    def get_outcomes(self, periods: Iterable[int]) -> tuple[bool, ...]:
        """Return what `is_due` would for each of `periods`, without recording them."""
        return tuple([(self._updates + 1) % period == 0 for period in periods])


class Learner[SettingsT](nn.Module):
    """Base class of an algorithm's networks and learning rule. Subclasses implement `build_actor` and `update`.

    Keep all mutable state in parameters and buffers, modify it in place, and draw random numbers with torch. The
    learner is then compiled, saved and resumed with no further code.

    The constructor sets `task`, `settings`, `actor` and `scalars`. `scalars.NAME` is the current value of a float
    setting or a schedule, as a scalar tensor, so that a new value needs no recompilation.

    Args:
        task: The observation and action spaces.
        settings: The run's settings, after `Settings.adapt_to_task`.
    """

    updates: Tensor
    """The number of completed updates, an int64 scalar."""

    def __init__(self, task: Task, settings: SettingsT) -> None:
        super().__init__()
        self.task, self.settings = task, settings
        self.scalars, self.update_counter = Scalars(vars(settings)), UpdateCounter()
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.actor: Any = self.build_actor(task, settings)

    @staticmethod
    def build_actor(task: Task, settings: SettingsT) -> Actor:
        """Return a new actor. It is the only network that acting needs, so loading an agent calls only this method.

        Args:
            task: The observation and action spaces.
            settings: The run's settings, after `Settings.adapt_to_task`.
        """
        raise NotImplementedError

    def update(self, batch: Any) -> dict[str, Tensor]:
        """Take one learning step, and return scalar tensors to log, by name.

        Args:
            batch: The sampler's batch. By default it is `Transitions` for `OffPolicySettings`, a `Window` for
                `SequenceSettings`, a `Rollout` for `OnPolicySettings`, and a `Minibatch` for `MinibatchSettings`.
        """
        raise NotImplementedError

    def prepare(self, rollout: Rollout) -> dict[str, Tensor]:
        """Return values, such as advantages, for the `extras` of a rollout's minibatches, each `[time, n_envs, ...]`.

        It is called once for each rollout, before its first `update`.

        Args:
            rollout: The complete rollout, shaped `[time, n_envs, ...]`.
        """
        return {}

    @property
    def saved_actor(self) -> Actor:
        """The network that is evaluated and saved. By default it is `actor`; it may be that of a `Target(actor)`."""
        actor: Actor = self.actor
        return actor

    @property
    def memory_size(self) -> int:
        """The size of the recurrent state that `explore` receives and returns. By default it is the actor's."""
        return int(self.actor.memory_size)

    def explore(self, obs: Observation, memory: Tensor) -> Choice:
        """Select the actions of one training step. By default, sample them from the actor.

        Args:
            obs: The current observation, each tensor shaped `[n_envs, ...]`.
            memory: The recurrent state, `[n_envs, memory_size]`. It is zero at the start of an episode.
        """
        distribution, memory = self.actor.step(obs, memory)
        action = distribution.sample()
        return Choice(action, self.actor.remember(memory, action))

    def follow(self, obs: Observation, memory: Tensor, action: Tensor) -> Choice:
        """Return the `Choice` for a given action. It replaces `explore` during warm-up.

        Override it to update the recurrent state, or to record the same extras as `explore`.

        Args:
            obs: The current observation, each tensor shaped `[n_envs, ...]`.
            memory: The recurrent state, `[n_envs, memory_size]`.
            action: The uniformly random actions, `[n_envs, action_size]`.
        """
        return Choice(action, memory)

    def critic_state_dict(self) -> dict[str, Tensor]:
        """Return the tensors to save beside the actor. Fine-tuning with `start_from` copies them back in place.

        By default, they are the trainable parameters and persistent buffers outside the actor, optimisers and targets.
        """
        excluded = [module for module in self.modules() if module is self.actor or isinstance(module, Adam | Target)]
        skipped = {self.updates, *(each for module in excluded for each in module.state_dict(keep_vars=True).values())}
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if tensor not in skipped and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        }

    def every(self, period: int) -> bool:
        """Return True in each `period`-th update, and in the calls to `explore` and `prepare` that precede it.

        Use it instead of a Python counter, which a trace would record as a constant.
        """
        return self.update_counter.is_due(period)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Put all modules except targets in training mode, for dropout and BatchNorm. It encloses each `update`."""
        for attributes in self._online_module_attributes:
            attributes["training"] = True
        try:
            yield
        finally:
            for attributes in self._online_module_attributes:
                attributes["training"] = False

    @cached_property
    def _online_module_attributes(self) -> list[dict[str, Any]]:
        # `train()` and `eval()` would cost a fifth of a small update.
        targets = {layer for module in self.modules() if isinstance(module, Target) for layer in module.modules()}
        return [vars(module) for module in self.modules() if module not in targets]
