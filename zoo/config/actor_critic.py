"""Settings mixins that actor-critic algorithms share.

List a mixin before the base class that selects the sampler: `class MySettings(CriticSettings, OffPolicySettings)`.
Each resolves its own `auto` values in `adapt_to_task`, so the learner never sees one.
"""

from typing import TYPE_CHECKING, Any, Self

from zoo.config.fields import Auto, Category, NonNegative, setting
from zoo.config.schedules import Schedule
from zoo.config.settings import Settings

if TYPE_CHECKING:
    from zoo.nn.task import Task


class StabilitySettings(Settings):
    """Adds `layer_norm`, to pass to the networks of `zoo.nn`, and `average_actor`, for `Learner.saved_actor`."""

    layer_norm: bool = setting(False, "Standardise each hidden layer before its activation.", category=Category.FIXED)
    average_actor: bool = setting(
        False, "Evaluate and save the actor's Polyak average, which is less noisy.", category=Category.FIXED
    )


class CriticSettings(Settings):
    """Adds `critic_learning_rate`, whose `auto` resolves to `learning_rate`."""

    critic_learning_rate: Auto[Schedule] = setting(None, "The critics' step size; auto is learning_rate.")

    def adapt_to_task(self, task: Task) -> Self:
        return _resolve_auto(super().adapt_to_task(task), "critic_learning_rate", self.learning_rate)


class SharedEncoderSettings(CriticSettings):
    """Adds `share_encoder` to `CriticSettings`. Its `auto` resolves to `should_share_encoder(task)`."""

    share_encoder: Auto[bool] = setting(None, "Give actor and critic one encoder; auto does so for images.")

    def should_share_encoder(self, task: Task) -> bool:
        """Return the value of `share_encoder=auto` for `task`: by default, whether it has an image observation."""
        return task.has_images

    def adapt_to_task(self, task: Task) -> Self:
        return _resolve_auto(super().adapt_to_task(task), "share_encoder", self.should_share_encoder(task))


class PolicyGradientSettings(SharedEncoderSettings):
    """Adds the loss weights, gradient clipping and initial std of an on-policy actor-critic, such as A2C or PPO."""

    entropy_bonus: Schedule = setting(0.0, "The weight of the policy's entropy.", (0.0, 0.001, 0.01))
    max_grad_norm: float = setting(0.5, "The limit on each network's gradient norm.", gt=0)
    initial_std: float = setting(1.0, "The initial std of continuous actions, in half-ranges.", gt=0)
    value_weight: NonNegative = setting(0.5, "The weight of the value loss, which matters for a shared encoder.")


class TemperatureSettings(Settings):
    """Adds SAC's entropy temperature. `target_entropy=auto` resolves to `entropy_per_dimension * task.continuous`."""

    temperature: float = setting(0.2, "The weight of entropy against reward: its initial value, if learned.", gt=0)
    learn_temperature: bool = setting(True, "Adjust the temperature to hold the entropy at its target.")
    target_entropy: Auto[float] = setting(None, "Continuous actions' target entropy, in nats.")
    entropy_per_dimension: float = setting(-1.0, "The target entropy of each dimension, where target_entropy is auto.")

    def adapt_to_task(self, task: Task) -> Self:
        target_entropy = self.entropy_per_dimension * task.continuous
        return _resolve_auto(super().adapt_to_task(task), "target_entropy", target_entropy)


def _resolve_auto[SettingsT: Settings](settings: SettingsT, name: str, value: Any) -> SettingsT:
    """Return `settings` with the field `name` set to `value` if it is `auto`."""
    return settings.model_copy(update={name: value}) if getattr(settings, name) is None else settings
