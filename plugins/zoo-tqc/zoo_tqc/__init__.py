"""Truncated Quantile Critics."""

from collections.abc import Callable
from pathlib import Path

from zoo.plugin import Algorithm, Count, Fraction, OffPolicySettings, Positive, Range, hookimpl, setting


class TqcSettings(OffPolicySettings):
    critics: Positive = setting(2, "How many critics pool their quantiles.", (2, 5), le=64)
    quantiles: Count = setting(25, "Quantiles of the return that each critic predicts.", ge=2, le=1024)
    dropped: Count = setting(2, "How many of the pool's top quantiles are dropped for each critic.", (0, 1, 2, 5))
    tau: Fraction = setting(0.005, "How far the target critics move at each update.", Range(0.002, 0.05, log=True))
    initial_temperature: float = setting(1.0, "The first weight of the entropy, which is then learned.", gt=0)


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="tqc",
            summary="Truncated Quantile Critics: soft actor-critic that drops its most optimistic estimates.",
            paper="Kuznetsov et al. 2020, https://arxiv.org/abs/2005.04269",
            settings=TqcSettings,
            learner="zoo_tqc.learner:Tqc",
            actions=("continuous",),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets.yaml"),
        )
    )
