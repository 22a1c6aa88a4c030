"""Deep Q-Network."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from pydantic import field_validator

from zoo.plugin import (
    Algorithm,
    Count,
    Fraction,
    Positive,
    Range,
    Schedule,
    TunedReplaySettings,
    hookimpl,
    setting,
)


class DqnSettings(TunedReplaySettings):
    # The actor is the critic, so fine-tuning has nothing to fit while the actor is frozen.
    defaults: ClassVar = {"learning_rate": "2e-3..0", "n_step": 4, "replay_recency": 1, "actor_warmup_updates": 0}

    epsilon: Schedule = setting("1..0.05@0.2", "The probability of a random action.", ("1..0.05@0.1", "1..0.05@0.4"))
    double: bool = setting(True, "Let the online network choose the action that the target values.")
    tau: Fraction = setting(0.02, "The target network's Polyak coefficient.", Range(0.005, 0.1, log=True))
    hard_targets: bool = setting(False, "Copy the network to the target periodically, instead of averaging by tau.")
    target_every: Positive = setting(100, "Updates between those copies.")
    huber_delta: float = setting(1.0, "Errors beyond this count linearly, and not squared.", gt=0)
    max_grad_norm: float = setting(10.0, "The limit on the gradient's norm.", gt=0)
    embedding: Count = setting(0, "The embedding size for integer observations; 0 is one-hot.", le=4096)

    @field_validator("epsilon")
    @classmethod
    def _check_epsilon(cls, epsilon: Schedule) -> Schedule:
        if max(epsilon.start, epsilon.end) > 1:
            raise ValueError("must be at most 1")
        return epsilon


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="dqn",
            summary="Double DQN: action values for discrete actions, from replay with n-step returns.",
            paper="van Hasselt et al. 2016, https://arxiv.org/abs/1509.06461",
            settings=DqnSettings,
            learner="zoo_dqn.learner:Dqn",
            actions=("discrete",),
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
