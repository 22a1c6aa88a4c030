"""Distributed SAC: recurrent, for any kind of action, in one process or on Ray."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from zoo.distributed import WindowSettings
from zoo.plugin import (
    Algorithm,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Schedule,
    TemperatureSettings,
    Texts,
    hookimpl,
    setting,
)


class SacDistSettings(TemperatureSettings, WindowSettings):
    defaults: ClassVar = {"temperature": 0.1}
    drawable: ClassVar = WindowSettings.drawable | {
        *("tau", "target_every", "critic_subset", "critic_clip", "target_entropy", "choice_entropy"),
        *("trace_lambda", "rho_cap", "c_cap", "transition_kl", "curiosity_strength"),
    }

    state_size: Positive = setting(64, "The width of the GRU, or of the layer that prediction trains.", le=4096)
    critics: Positive = setting(2, "Critics in the ensemble.", le=256)
    critic_subset: Positive = setting(2, "Each minimum is over this many critics, resampled.")
    joint_critic: bool = setting(
        True, "For hybrid actions, value both kinds together, not each with a head of its own."
    )
    critic_clip: NonNegative = setting(0.0, "A continuous critic's maximum distance from its target; 0 is no limit.")
    tau: Fraction = setting(0.01, "The target networks' Polyak coefficient.", Range(0.002, 0.05, log=True))
    target_every: Positive = setting(1, "Updates between those of the targets.")

    trace_lambda: Fraction = setting(0.9, "With n_step above 1, the trace decay for each later step.")
    rho_cap: NonNegative = setting(1.0, "V-trace's limit on the importance weight of a step's own error.")
    c_cap: NonNegative = setting(1.0, "V-trace's limit on the importance weight that later errors inherit.")

    choice_entropy: Fraction = setting(0.5, "The entropy of discrete actions, as a fraction of the maximum.")

    noise: Schedule = setting(0.0, "The probability of a random discrete action, and the std added before the tanh.")
    q_learning: bool = setting(False, "Learn discrete actions by Double DQN, with no policy or temperature for them.")
    epsilon: Schedule = setting(0.2, "With q_learning, the probability of a random discrete action.")

    prediction: bool = setting(False, "Also train the encoder to predict states, rewards and observations.")
    transition_kl: NonNegative = setting(0.8, "The weight of predicted states' KL to a standard Gaussian.")
    extra_data: Texts = setting((), "Keys of the observation, or indices of a vector, that only training may use.")
    predict_extra_data: bool = setting(True, "Give those to the transition model, and reconstruct them.")
    curiosity: bool = setting(False, "Reward steps whose outcome a learned model fails to predict.")
    curiosity_strength: NonNegative = setting(1.0, "The weight of that reward.")
    rnd: bool = setting(False, "Explore by taking the most novel of several sampled actions.")
    rnd_candidates: Positive = setting(10, "How many actions are sampled for that.", le=10_000)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.critic_subset > self.critics:
            raise ValueError(f"critic_subset is {self.critic_subset}, which is more than the {self.critics} critics")
        for name, schedule in {"noise": self.noise, "epsilon": self.epsilon}.items():
            if max(schedule.start, schedule.end) > 1:
                raise ValueError(f"{name} must be at most 1")
        return self


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="sac-dist",
            summary="Distributed SAC: recurrent, for discrete, continuous or hybrid actions, alone or on Ray.",
            paper="Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905",
            settings=SacDistSettings,
            learner="zoo_sac_dist.learner:SacDist",
            actions=("continuous", "discrete", "hybrid"),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets.yaml"),
            runner="zoo.distributed:WindowLoop",
            ray_runner="zoo.distributed:ClusterRunner",
        )
    )


@hookimpl
def register_environments() -> None:
    import gymnasium

    if "PendulumNoVelocity-v1" not in gymnasium.registry:
        gymnasium.register("PendulumNoVelocity-v1", "zoo_sac_dist.pendulum:PendulumNoVelocity", max_episode_steps=200)
