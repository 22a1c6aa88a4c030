"""The defaults that the built-in replay algorithms share, which need no preset."""

from typing import Any, ClassVar

from pydantic import model_validator

from zoo.config.actor_critic import StabilitySettings
from zoo.config.fields import parse_none
from zoo.config.run_size import RunSize
from zoo.config.settings import OffPolicySettings


class TunedReplaySettings(StabilitySettings, OffPolicySettings):
    """The defaults of `sac`, `td3` and `dqn`. The learner must apply `StabilitySettings`.

    Rewards are normalised by default, unless `reward_scale` is a number.
    """

    defaults: ClassVar = {
        "layer_norm": True,
        "average_actor": True,
        "normalize_rewards": True,
        "replay_recency": 2,
        "n_step": 3,
        "learning_rate": "2e-3..1e-4",
        "warmup_hold": None,
        "n_envs": RunSize.choose_env_count,
        "warmup_steps": RunSize.choose_warmup_steps,
        "updates_per_step": RunSize.choose_updates_per_step,
    }

    @model_validator(mode="before")
    @classmethod
    def _keep_raw_rewards(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if parse_none(values.get("reward_scale")) is None else {"normalize_rewards": False} | values
