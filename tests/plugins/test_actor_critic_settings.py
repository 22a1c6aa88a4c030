"""The settings mixins that the built-in actor-critic algorithms share."""

import pytest
from gymnasium import spaces

from zoo.nn import Task
from zoo.registry.plugins import get_registry
from zoo_ppo import PpoSettings
from zoo_sac import SacSettings

TASK = Task(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (3,)))


@pytest.mark.parametrize("algorithm", ["a2c", "a3c", "ppo", "td3", "ddpg", "sac", "sac-v"])
def test_auto_critic_learning_rate_resolves_to_schedule_in_copy(algorithm):
    settings = get_registry().get_algorithm(algorithm).settings(learning_rate="1e-2..0")
    assert settings.adapt_to_task(TASK).critic_learning_rate == settings.learning_rate
    assert settings.model_dump(mode="json")["critic_learning_rate"] == "auto"


def test_explicit_zero_is_not_resolved_as_auto():
    adapted = SacSettings(critic_learning_rate=0, target_entropy=0).adapt_to_task(TASK)
    assert (adapted.critic_learning_rate.start, adapted.target_entropy) == (0, 0)


def test_ppo_field_order_preserves_seeded_tuning():
    expected = ["gae_lambda", "clip", "entropy_bonus"]
    assert [name for name in PpoSettings.model_fields if name in expected] == expected
