"""The settings that a batched environment decides: `n_envs`, the device and whether evaluation is possible."""

from typing import Any

from zoo.agents.evaluation import SCORE_EPISODES
from zoo.config.parsing import SettingsSource, get_setting_names
from zoo.config.settings import Settings
from zoo.envs.vector.batched import BatchedVectorEnv
from zoo.envs.vector.factory import prefers_vector_entry_point
from zoo.training.auto_settings import suggest_gpu
from zoo.training.run_config import RunConfig, require_step_per_env
from zoo.utils.errors import ZooError
from zoo.utils.state import State


def has_env_count(config: RunConfig) -> bool:
    """Return whether the user, a preset or the start agent gave `n_envs`."""
    return "n_envs" in get_setting_names(config.get_sources())


def keep_env_kind(config: RunConfig, state: State) -> RunConfig:
    """Keep an id with both entry points on the one whose episodes the checkpoint `state` holds."""
    if not (config.env_config.spec and config.env_config.spec.vector_entry_point):
        return config
    if any(value for name, value in state.items() if name.endswith("collector.is_batched")):
        return config.with_sources(SettingsSource("the checkpoint", {"vector_entry_point": True, "env_workers": 0}))
    could_be_batched = prefers_vector_entry_point(config.env_config, config.merge_settings(), render_mode=None)
    return config.with_sources(
        SettingsSource("the checkpoint", {"vector_entry_point": False} if could_be_batched else {})
    )


def adapt_to_batched_env(config: RunConfig, settings: Settings, envs: BatchedVectorEnv) -> Settings:
    name, env_count = config.env_config.name, len(envs.rows)
    if "n_envs" in get_setting_names(config.sources) and settings.n_envs != env_count:
        raise ZooError(
            f"n_envs is {settings.n_envs:,}, but {name} has num_envs={env_count:,}. Make them equal; a new run may "
            "also leave n_envs out."
        )
    require_step_per_env(settings.steps, env_count)
    if settings.env_workers:
        raise config.env_config.make_env_workers_error()
    changes: dict[str, Any] = {}
    if config.env_config.capabilities.has_one_instance:
        if settings.eval_every:
            raise ZooError(
                "Evaluation needs a second environment. Pass a function that makes one, or set eval_every=0."
            )
        changes["eval_every"] = 0
    is_on_gpu = envs.tensor_device is not None and envs.tensor_device.type == "cuda"
    if settings.device == "auto" and is_on_gpu:
        suggest_gpu(f"{name} gives tensors on a GPU", str(envs.tensor_device))
        changes["device"] = "cpu"
    # With both entry points, the run must learn as it would on single environments.
    if not config.env_config.has_both_entry_points:
        settings = settings.adapt_to_env_count(env_count, get_setting_names(config.get_sources()))
        changes["final_episodes"] = settings.final_episodes or max(
            settings.eval_episodes, min(env_count, SCORE_EPISODES)
        )
    return settings.model_copy(update=changes)
