"""Proximal Policy Optimization."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from zoo.plugin import (
    Algorithm,
    Fraction,
    MinibatchSettings,
    PolicyGradientSettings,
    RunSize,
    Schedule,
    hookimpl,
    setting,
)


class ClippedObjectiveSettings(MinibatchSettings):
    """A separate base class, so that these fields precede `entropy_bonus`: a seeded `zoo tune` draws in field order."""

    gae_lambda: Fraction = setting(0.95, "GAE's lambda: 0 is one-step TD, 1 is Monte Carlo.", (0.8, 0.9, 0.95, 0.98))
    clip: Schedule = setting(0.2, "How far from 1 a probability ratio may move.", (0.1, 0.2, 0.3))


class PpoSettings(PolicyGradientSettings, ClippedObjectiveSettings):
    defaults: ClassVar = {
        "steps": 200_000,
        "learning_rate": "1e-3..0",
        # A higher gamma penalises termination more, and more noise escapes local optima. Both need more steps.
        "gamma": lambda size: 0.995 if size.is_long else 0.99,
        "n_envs": RunSize.choose_env_count,
        "rollout_steps": lambda size: max((2048 if size.is_long else 1024) // size.n_envs, 32),
        "batch_size": 128,
        "initial_std": lambda size: 0.8 if size.is_long else 0.5,
    }

    kl_penalty: Schedule = setting(
        "0..0.3@0.5..1", "The weight of the KL from the rollout's policy, in scaled rewards."
    )


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="ppo",
            summary="Proximal Policy Optimization: clipped policy gradients over recent rollouts.",
            paper="Schulman et al. 2017, https://arxiv.org/abs/1707.06347",
            settings=PpoSettings,
            learner="zoo_ppo.learner:Ppo",
            actions=("discrete", "continuous", "hybrid"),
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
