"""Choosing the vector that steps a run's environments."""

from contextlib import suppress

from gymnasium import vector

from zoo.config.settings import Settings
from zoo.envs.batched_env import BatchedEnv
from zoo.envs.config import ENV_COUNT, EnvConfig
from zoo.envs.kwargs import accepts_keyword
from zoo.envs.vector.base import VectorEnv
from zoo.envs.vector.batched import BatchedVectorEnv
from zoo.envs.vector.episode_state import REPLAY_KEY, has_state_methods
from zoo.envs.vector.subprocess import SubprocessVectorEnv
from zoo.envs.vector.sync import SyncVectorEnv
from zoo.utils.errors import ZooError

APPLIES_WRAPPERS_KEY = "zoo_applies_wrappers"
CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
# NumPy's overhead makes fewer CartPoles faster to step one at a time.
MIN_BATCHED_CARTPOLES = 12


def make_vector_env(
    env_config: EnvConfig, settings: Settings, render_mode: str | None, has_env_count: bool = True
) -> VectorEnv:
    """Without `has_env_count`, a batched environment's own default for `num_envs` replaces `settings.n_envs`."""
    seed, count, action_mask = settings.seed, settings.n_envs, settings.action_mask
    if settings.env_workers and not env_config.is_always_batched:
        return SubprocessVectorEnv(env_config, count, settings.env_workers, seed, action_mask, render_mode)
    if settings.vector_entry_point and prefers_vector_entry_point(env_config, settings, render_mode):
        with suppress(ZooError):  # It breaks the contract, as by declaring no autoreset mode. The single ones remain.
            return BatchedVectorEnv(env_config, _build_vector_entry_point(env_config, settings), seed, action_mask)
    env = env_config.build(render_mode, count if has_env_count else env_config.get_default_env_count() or count)
    if isinstance(env, vector.VectorEnv):
        return BatchedVectorEnv(env_config, env, seed, action_mask)
    return SyncVectorEnv(env_config, range(count), seed, action_mask, render_mode, env)


def prefers_vector_entry_point(env_config: EnvConfig, settings: Settings, render_mode: str | None) -> bool:
    """Return whether an id with both entry points can train on its batched environment and lose nothing."""
    spec = env_config.spec
    if not (spec and env_config.has_both_entry_points):
        return False
    if (
        settings.n_envs == 1
        or settings.env_workers
        or render_mode
        or env_config.wrappers
        or ENV_COUNT in env_config.kwargs
    ):
        return False
    if env_config.is_builtin:
        has_time_limit = bool(env_config.max_episode_steps or spec.max_episode_steps)
        if not (spec.entry_point == CARTPOLE and has_time_limit and settings.n_envs >= MIN_BATCHED_CARTPOLES):
            return False
    single, batched = env_config.load_creator(), env_config.load_creator(uses_vector_entry_point=True)
    if spec.additional_wrappers and not _read_metadata(batched, APPLIES_WRAPPERS_KEY):
        return False
    if (has_state_methods(single) or _read_metadata(single, REPLAY_KEY)) and not has_state_methods(batched):
        return False
    return all(accepts_keyword(batched, name) for name in env_config.get_vector_entry_point_kwargs())


def _build_vector_entry_point(env_config: EnvConfig, settings: Settings) -> BatchedEnv:
    if env_config.is_builtin:
        from zoo.envs.vector.cartpole import SeededCartPoles

        return SeededCartPoles(settings.seed, num_envs=settings.n_envs, **env_config.get_vector_entry_point_kwargs())
    if not isinstance(env := env_config.build(None, settings.n_envs, uses_vector_entry_point=True), vector.VectorEnv):
        env.close()
        raise ZooError(f"The vector_entry_point of {env_config.name} returned a single environment.")
    return env


def _read_metadata(creator: object, key: str) -> object:
    """`metadata` is a property on a wrapper's class, and absent from a function."""
    metadata = getattr(creator, "metadata", None)
    return isinstance(metadata, dict) and metadata.get(key)
