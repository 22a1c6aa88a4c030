"""Asynchronous Advantage Actor-Critic."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field

from zoo.plugin import Algorithm, Auto, Positive, hookimpl, setting
from zoo_a2c import A2cSettings


class A3cSettings(A2cSettings):
    defaults: ClassVar = {"n_envs": 1, "rollout_steps": 32, "entropy_bonus": 0.001, "threads": 1}

    workers: Auto[Annotated[Positive, Field(le=256)]] = setting(
        None, "Processes that learn, each from n_envs environments; auto is 2, or 1 where only one may be made."
    )

    def adapt_to_run(self, allows_one_env: bool, chosen: Collection[str]) -> Self:
        workers = self.workers or (1 if allows_one_env else 2)
        return super().adapt_to_run(allows_one_env, chosen).model_copy(update={"workers": workers})


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="a3c",
            summary="A2C in worker processes that update shared networks without locks. A seed doesn't reproduce it.",
            paper="Mnih et al. 2016, https://arxiv.org/abs/1602.01783",
            settings=A3cSettings,
            learner="zoo_a2c.learner:A2c",
            runner="zoo_a3c.runner:A3c",
            actions=("discrete", "continuous", "hybrid"),
            presets=Path(__file__).with_name("presets.yaml"),
            reproducible=False,
        )
    )
