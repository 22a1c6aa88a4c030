"""DDPG: "Continuous Control with Deep Reinforcement Learning" (Lillicrap et al. 2016).

It is TD3 with one critic and no delay, so its learning rule is the one in `zoo_td3.learner`.
"""

from zoo.nn import ActionValues, DeterministicActor, Task
from zoo_ddpg import DdpgSettings
from zoo_ddpg.encoders import GRID_FEATURES, apply_encoder_settings
from zoo_td3.learner import Td3


class Ddpg(Td3):
    settings: DdpgSettings

    @staticmethod
    def build_actor(task: Task, settings: DdpgSettings) -> DeterministicActor:  # type: ignore[override]
        return Td3.build_actor(apply_encoder_settings(task, settings), settings)

    def build_critics(self) -> ActionValues:
        task, settings = apply_encoder_settings(self.task, self.settings), self.settings
        if not settings.share_encoder:
            return ActionValues(task, settings.hidden, settings.activation, copies=1, layer_norm=settings.layer_norm)
        # With a linear head, the best action would be the same in every state.
        hidden = settings.hidden or (GRID_FEATURES,)
        return ActionValues(
            task, hidden, settings.activation, copies=1, encoder=self.actor.encoder, layer_norm=settings.layer_norm
        )

    @property
    def saved_actor(self) -> DeterministicActor:
        return self.actor if self.settings.hard_targets else super().saved_actor

    def update_targets(self) -> None:
        if not self.settings.hard_targets:
            super().update_targets()
        elif self.every(self.settings.target_every * self.settings.policy_delay):
            self.target_actor.update()
            self.target_critics.update()
