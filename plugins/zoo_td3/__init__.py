"""Twin Delayed DDPG."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Literal

from zoo.plugin import (
    Algorithm,
    Fraction,
    NonNegative,
    OffPolicySettings,
    Positive,
    Range,
    Schedule,
    SharedEncoderSettings,
    StabilitySettings,
    TunedReplaySettings,
    hookimpl,
    setting,
)


class Td3Settings(StabilitySettings, SharedEncoderSettings, OffPolicySettings):
    """The settings of TD3's learning rule, with defaults close to the paper's, for variants to build on."""

    tau: Fraction = setting(0.005, "The target networks' Polyak coefficient.", Range(0.002, 0.05, log=True))
    policy_delay: Positive = setting(2, "Critic updates for each update of the actor and the targets.")
    noise: Schedule = setting(0.1, "The std of exploration noise, in half-ranges.", Range(0.05, 0.5, log=True))
    noise_scales: tuple[NonNegative, ...] = setting((), "A factor on that noise for each action dimension.")
    noise_type: Literal["gaussian", "ou"] = setting(
        "gaussian", "gaussian is drawn anew at each step; ou (Ornstein-Uhlenbeck) drifts, from 0 in each episode."
    )
    ou_theta: Fraction = setting(0.15, "The mean-reversion rate of ou noise.")
    ou_dt: float = setting(0.01, "The time step of ou noise.", gt=0, le=1)
    target_noise: NonNegative = setting(0.2, "The std of the noise on target actions, in half-ranges.")
    target_noise_clip: NonNegative = setting(0.5, "The limit on that noise.")
    critic_weight_decay: NonNegative = setting(0.0, "The L2 penalty on the critics' weights.")
    saturation_penalty: NonNegative = setting(0.0, "The L2 penalty on the actor's outputs before the tanh.")


class TunedTd3Settings(TunedReplaySettings, Td3Settings):
    defaults: ClassVar = {"tau": 0.05, "noise": "0.3..0.1", "target_noise": 0.1, "saturation_penalty": 1e-4}


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="td3",
            summary="Twin Delayed DDPG: a deterministic actor and twin critics, from replay.",
            paper="Fujimoto et al. 2018, https://arxiv.org/abs/1802.09477",
            settings=TunedTd3Settings,
            learner="zoo_td3.learner:Td3",
            actions=("continuous",),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
