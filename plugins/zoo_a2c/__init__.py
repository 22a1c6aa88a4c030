"""Advantage Actor-Critic."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from zoo.plugin import (
    Algorithm,
    Auto,
    Count,
    Fraction,
    OnPolicySettings,
    PolicyGradientSettings,
    Positive,
    hookimpl,
    setting,
)


class A2cSettings(PolicyGradientSettings, OnPolicySettings):
    defaults: ClassVar = {"steps": 200_000, "learning_rate": "2e-3..0", "n_envs": 8, "rollout_steps": 8}

    n_step: Auto[Annotated[Positive, Field(le=256)]] = setting(
        None, "Rewards summed before a return bootstraps; auto sums all, which with whole_episodes is Monte Carlo."
    )
    twin_critics: bool = setting(False, "Train two critics, and use the lower of their values.")
    tau: Fraction = setting(1.0, "The target critic's Polyak coefficient; 1 needs no target.")
    critic_first: bool = setting(False, "Update the critic first, and take advantages from its new values.")
    embedding: Count = setting(0, "The embedding size for integer observations; 0 is one-hot.", le=4096)


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="a2c",
            summary="Advantage Actor-Critic: one policy-gradient step for each short rollout or episode.",
            paper="Mnih et al. 2016, https://arxiv.org/abs/1602.01783",
            settings=A2cSettings,
            learner="zoo_a2c.learner:A2c",
            actions=("discrete", "continuous", "hybrid"),
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
