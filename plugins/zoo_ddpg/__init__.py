"""Deep Deterministic Policy Gradient."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from zoo.plugin import Algorithm, Count, Layers, Positive, hookimpl, setting
from zoo_td3 import Td3Settings

if TYPE_CHECKING:
    from zoo.nn import Task


def is_grid(task: Task) -> bool:
    """Return whether the observation is a single image, or a single real-valued `Box` with three axes."""
    leaf = task.leaves[0]
    return not task.observations.is_nested and (leaf.kind == "image" or (leaf.kind == "real" and len(leaf.shape) == 3))


class DdpgSettings(Td3Settings):
    defaults: ClassVar = {"policy_delay": 1}

    hard_targets: bool = setting(False, "Copy the networks to the targets periodically, instead of averaging by tau.")
    target_every: Positive = setting(100, "Updates of the actor between those copies.")
    ego_features: Count = setting(0, "The number of leading features that describe the agent; the rest get an MLP.")
    others_hidden: Layers = setting((128, 64), "The widths of the layers that encode the rest.", min_length=1)

    def should_share_encoder(self, task: Task) -> bool:
        return task.has_images or is_grid(task)

    @model_validator(mode="after")
    def _check_single_encoder(self) -> Self:
        if self.ego_features and self.encoder:
            raise ValueError("ego_features and encoder both choose the encoder. Set only one")
        return self


@hookimpl
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    register(
        Algorithm(
            name="ddpg",
            summary="Deep Deterministic Policy Gradient: a deterministic actor and one critic, from replay.",
            paper="Lillicrap et al. 2016, https://arxiv.org/abs/1509.02971",
            settings=DdpgSettings,
            learner="zoo_ddpg.learner:Ddpg",
            actions=("continuous",),
            needs_bounded_actions=True,
            presets=Path(__file__).with_name("presets.yaml"),
            tested_on_gpu=True,
        )
    )
