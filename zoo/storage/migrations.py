"""Upgrading stored JSON to the current format as it is read. The files themselves are not rewritten."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from zoo.storage.atari_migration import add_atari_kwargs

# The behaviour of format 1, for each setting that it lacked or whose default has changed since.
FORMAT_1_SETTINGS: Mapping[str, Any] = {
    "reward_scale": 1.0,
    "observation_scaling": "plain",
    "pad_images": False,
    "vector_entry_point": False,
}
_REPLAY_SETTINGS: Mapping[str, Any] = {
    "replay_recency": 0.0,
    "layer_norm": False,
    "average_actor": False,
    "normalize_rewards": False,
    "learning_rate": 1e-3,
    "n_envs": 1,
    "warmup_steps": 1000,
    "warmup_hold": 1,
    "updates_per_step": 1.0,
    "n_step": 1,
    "tau": 0.005,
}
_ENTROPY_SETTINGS: Mapping[str, Any] = {"entropy_per_dimension": -1.0}
FORMAT_1_ALGORITHM_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "sac": {**_REPLAY_SETTINGS, **_ENTROPY_SETTINGS, "batch_size": 128, "temperature": 0.2, "policy_delay": 1},
    "sac-v": {**_REPLAY_SETTINGS, **_ENTROPY_SETTINGS},
    "sac-dist": _ENTROPY_SETTINGS,
    "td3": {**_REPLAY_SETTINGS, "noise": 0.1, "target_noise": 0.2, "saturation_penalty": 0.0},
    "ddpg": {**_REPLAY_SETTINGS, "saturation_penalty": 0.0},
    "dqn": {
        **_REPLAY_SETTINGS,
        "learning_rate": "1e-3..0",
        "updates_per_step": 0.25,
        "n_step": 3,
        "tau": 0.02,
        "epsilon": "1..0.05@0.2",
    },
    "ppo": {"kl_penalty": 0.0, "gamma": 0.99, "n_envs": 1, "rollout_steps": 1024, "initial_std": 0.5},
}
_NEWER_NAMES = {"layer_norm", "average_actor", "entropy_per_dimension", "policy_delay", "kl_penalty"}
# A stored run that lists all of these is of a subclass of OffPolicySettings, as a third-party plugin's may be.
_REPLAY_NAMES = {"buffer_size", "warmup_steps", "updates_per_step", "update_every", "n_step"}


def add_format_1_settings(settings: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    """Add the format 1 value of each absent setting. Files list every setting, so an absent one is newer."""
    present = {str(name).lower() for name in settings}
    old_values = {**FORMAT_1_SETTINGS, **FORMAT_1_ALGORITHM_SETTINGS.get(algorithm, {})}
    if present >= _REPLAY_NAMES:
        old_values["replay_recency"] = 0.0
    return {**settings, **{name: value for name, value in old_values.items() if name not in present}}


def add_inherited_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Add the format 1 value of each absent setting in `names`, for a plugin that subclasses a built-in's settings."""
    present = {str(name).lower() for name in settings}
    old_values = {name: values[name] for values in FORMAT_1_ALGORITHM_SETTINGS.values() for name in values}
    return {**settings, **{name: old_values[name] for name in _NEWER_NAMES - present if name in names}}


def _get_algorithm_name(record: dict[str, Any]) -> str:
    """`record` is unvalidated, so it may have any form."""
    return str(algorithm.get("name")) if isinstance(algorithm := record.get("algorithm"), dict) else ""


def _upgrade_format_1(document: dict[str, Any]) -> None:
    add_atari_kwargs(document)
    if isinstance(settings := document.get("settings"), dict):
        document["settings"] = add_format_1_settings(settings, _get_algorithm_name(document))
    # An experiment stores only the user's settings and the preset's, so the old defaults are added to its preset.
    if isinstance(setup := document.get("setup"), dict) and isinstance(preset := setup.get("preset") or {}, dict):
        user_settings = setup["settings"] if isinstance(setup.get("settings"), dict) else {}
        old_values = add_format_1_settings(preset, _get_algorithm_name(setup))
        setup["preset"] = {name: value for name, value in old_values.items() if name not in user_settings}


_UPGRADES: list[Callable[[dict[str, Any]], None]] = [_upgrade_format_1]
FORMAT_VERSION = len(_UPGRADES) + 1


def upgrade_document(document: dict[str, Any]) -> None:
    """Bring an unvalidated document from its `format_version` to the current one, in place."""
    for upgrade in _UPGRADES[document["format_version"] - 1 :]:
        upgrade(document)
    document["format_version"] = FORMAT_VERSION
