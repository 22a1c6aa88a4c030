"""Soft Actor-Critic, with twin target critics (`sac`) or with a value network (`sac-v`)."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from zoo.plugin import (
    Algorithm,
    CriticSettings,
    Fraction,
    OffPolicySettings,
    Positive,
    Range,
    StabilitySettings,
    TemperatureSettings,
    TunedReplaySettings,
    hookimpl,
    setting,
)


class SoftSettings(TemperatureSettings, StabilitySettings, CriticSettings, OffPolicySettings):
    tau: Fraction = setting(0.005, "The target networks' Polyak coefficient.", Range(0.002, 0.05, log=True))


class SacSettings(TunedReplaySettings, SoftSettings):
    defaults: ClassVar = {
        "tau": 0.05,
        "temperature": 0.05,
        "entropy_per_dimension": -0.75,
        "batch_size": lambda size: 192 if size.is_long else 128,
    }

    policy_delay: Positive = setting(2, "Critic updates for each update of the actor and the temperature.")


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="sac",
            summary="Soft Actor-Critic: a stochastic actor that also seeks entropy, and twin critics, from replay.",
            paper="Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905",
            settings=SacSettings,
            learner="zoo_sac.learner:Sac",
            actions=("continuous",),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
    register(
        Algorithm(
            name="sac-v",
            summary="Soft Actor-Critic in its first form, which bootstraps from a value network.",
            paper="Haarnoja et al. 2018, https://arxiv.org/abs/1801.01290",
            settings=SoftSettings,
            learner="zoo_sac.learner:SacV",
            actions=("continuous",),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets-v.yaml"),
            tested_on_gpu=True,
        )
    )
