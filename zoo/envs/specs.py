"""Looking an environment id up in Gymnasium's registry."""

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from zoo.utils.errors import ZooError, match_name, name_option


def find_spec(env_id: str) -> EnvSpec:
    """Return the Gymnasium spec that is registered as `env_id`, ignoring case. Nothing is imported.

    An id without a version selects the newest. An unknown or retired id raises `ZooError`.
    """
    if env_id not in gym.registry and (newest := find_newest_version(env_id)):
        if parse_env_id(env_id)[2] is not None:
            raise ZooError(f"{env_id} is retired or unknown; its newest version is {newest}.")
        env_id = newest
    hint = f"For an environment of your own, add {name_option('imports', '--import MODULE')}."
    return gym.registry[match_name(env_id, gym.registry, "environment", hint)]


def find_newest_version(env_id: str) -> str | None:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gym.error.Error:
        return None
    version = find_highest_version(namespace, name)
    return None if version is None else get_env_id(namespace, name, version)
