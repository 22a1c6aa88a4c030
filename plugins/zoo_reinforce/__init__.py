"""REINFORCE."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from pydantic import field_validator

from zoo.plugin import Algorithm, Count, OnPolicySettings, Schedule, hookimpl, setting


class ReinforceSettings(OnPolicySettings):
    defaults: ClassVar = {
        "steps": 200_000,
        "learning_rate": "5e-3..0",
        "whole_episodes": True,
        "n_envs": 8,
        "rollout_steps": 32,
        "normalize_rewards": False,
        "actor_warmup_updates": 0,  # There is no critic to fit first.
    }

    entropy_bonus: Schedule = setting(0.01, "The weight of the policy's entropy.", (0.0, 0.001, 0.01, 0.05))
    standardize_returns: bool = setting(True, "Give the returns of each update a mean of 0 and a std of 1.")
    initial_std: float = setting(1.0, "The initial std of continuous actions, in half-ranges.", gt=0)
    embedding: Count = setting(0, "The embedding size for integer observations; 0 is one-hot.", le=4096)

    @field_validator("whole_episodes")
    @classmethod
    def _check_whole_episodes(cls, whole_episodes: bool) -> bool:
        if not whole_episodes:
            raise ValueError("must be true, since reinforce has no critic to value an unfinished episode; a2c has")
        return whole_episodes


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="reinforce",
            summary="REINFORCE: the policy gradient from whole episodes, with no critic.",
            paper="Williams 1992, https://doi.org/10.1007/BF00992696",
            settings=ReinforceSettings,
            learner="zoo_reinforce.learner:Reinforce",
            actions=("discrete", "continuous", "hybrid"),
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
