"""The settings of an algorithm that learns from windows of replay, and can be distributed on Ray."""

from typing import ClassVar, Literal, Self

from pydantic import ValidationError, model_validator

from zoo.config.fields import Fraction, Maybe, NonNegative, Positive, Texts, setting
from zoo.config.settings import SequenceSettings
from zoo.distributed.hyperparameter_priors import Prior


class RaySettings(SequenceSettings):
    """`SequenceSettings`, with those of the processes on Ray. In their names, an "actor" is a rollout worker."""

    actors: Positive = setting(2, "On Ray: processes that each step n_envs environments.", le=4096)
    learners: Positive = setting(1, "On Ray: processes that each train an agent; the best is saved.", le=1024)
    actors_per_learner: Maybe[Positive] = setting(None, "On Ray: the most actors that a learner takes.")
    actor_noise_step: Fraction = setting(0.0, "On Ray: actor i explores with noise of at least i times this.")
    actor_noise_limit: Fraction = setting(0.1, "On Ray: the limit on that product.")
    chunk_steps: Positive = setting(50, "On Ray: steps of each environment that an actor sends at once.", le=100_000)
    whole_episodes: bool = setting(False, "On Ray: end chunks with episodes, and change weights only between them.")
    remote_actions: bool = setting(False, "On Ray: actors ask their learner for each action.")
    sync_every: Positive = setting(50, "On Ray: updates between the snapshots that a learner publishes.")
    queue_chunks: Positive = setting(2, "On Ray: the chunks that may wait for a learner, for each of its actors.")
    when_full: Literal["wait", "drop"] = setting("wait", "On Ray: at a full queue, actors wait or old chunks drop.")


class WindowSettings(RaySettings):
    """`SequenceSettings`, with the settings of Ray and of population search. Subclass it for a `WindowLearner`."""

    drawable: ClassVar = frozenset({"learning_rate", "gamma", "batch_size", "n_step", "updates_per_step"})
    """The settings that `draws` may name: those that may differ between learners that share weights."""

    evolve: bool = setting(True, "With several learners: now and then, give all of them the weights of the best.")
    evolve_episodes: Positive = setting(50, "Evaluation episodes of each learner that end a generation.")
    evolve_seconds: NonNegative = setting(180.0, "After this long, two episodes of each learner are enough.")
    elite_share: Fraction = setting(0.3, "The share of learners that are selected; at least one is.")
    retire_behind: Maybe[Positive] = setting(4, "Replace a learner whose selections trail the mean by this many.")
    draws: Texts = setting((), "Settings that each learner draws, such as [tau uniform 0.005 0.05, n_step choice 1 3].")

    @model_validator(mode="after")
    def _check_population(self) -> Self:
        if self.actors < self.learners:
            raise ValueError(f"Each of {self.learners} learners needs an actor. Set actors={self.learners} or more")
        for prior in map(Prior.parse, self.draws):
            if prior.name not in self.drawable:
                raise ValueError(
                    f"Learners can't draw {prior.name!r}. They can draw {', '.join(sorted(self.drawable))}"
                )
            for value in prior.test_values:
                try:
                    self.model_validate(self.model_dump() | {"draws": (), prior.name: value})
                except ValidationError as error:
                    reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                    raise ValueError(f"The draw of {prior.name} can give {value!r}: {reason}") from None
        return self
