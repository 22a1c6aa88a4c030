"""Atari games, with the preprocessing of Mnih et al. 2015 and the sticky actions of Machado et al. 2018."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.plugin import hookimpl

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

GAME_PATTERN = "ALE/*"
ALE_ENTRY_POINT = "ale_py.env:AtariEnv"
# These games also have ids outside the namespace, such as Pong-v4 and PongNoFrameskip-v4.
LEGACY_GAMES = """
Adventure AirRaid Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling
Boxing Breakout Carnival Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk ElevatorAction Enduro
FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond JourneyEscape Kangaroo Krull KungFuMaster
MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong Pooyan PrivateEye Qbert Riverraid RoadRunner Robotank
Seaquest Skiing Solaris SpaceInvaders StarGunner Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor
YarsRevenge Zaxxon
"""

COMMON_SETTINGS = {
    "steps": 10_000_000,
    "frame_stack": 4,
    "reward_clip": 1,
    "normalize_rewards": False,
    "hidden": [],  # The image encoder ends in a dense layer.
    "gamma": 0.99,
    "eval_episodes": 5,
}
PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {
        "n_envs": 8,
        "rollout_steps": 128,
        "batch_size": 256,
        "epochs": 4,
        "learning_rate": "2.5e-4..0",
        "clip": 0.1,
        "kl_penalty": 0,
        "entropy_bonus": 0.01,
    },
    "a2c": {"n_envs": 16, "rollout_steps": 5, "learning_rate": "7e-4..0", "entropy_bonus": 0.01},
    "dqn": {
        "n_envs": 1,
        "buffer_size": 200_000,
        "replay_recency": 0,
        "n_step": 3,
        "normalize_rewards": False,
        "layer_norm": False,
        "average_actor": False,
        "warmup_steps": 20_000,
        "warmup_hold": 1,
        "batch_size": 32,
        "updates_per_step": 0.25,
        "learning_rate": 1e-4,
        "epsilon": "1..0.01@0.1",
        "hard_targets": True,
        "target_every": 1000,
    },
}


def find_game_spec(env_id: str) -> EnvSpec:
    import gymnasium as gym
    from gymnasium.envs.registration import WrapperSpec

    from zoo.plugin import find_spec, missing_extra

    # Importing ale_py would replace a user's own environment of this id, such as Tennis-v0.
    for spec in gym.registry.values():
        if spec.id.lower() == env_id.lower() and spec.entry_point != ALE_ENTRY_POINT:
            return spec
    try:
        import_module("cv2")
        import_module("ale_py")  # This registers the games.
    except ModuleNotFoundError:
        raise missing_extra(env_id, "atari") from None
    spec = find_spec(env_id)
    kwargs = {"registered_frameskip" if name == "frameskip" else name: value for name, value in spec.kwargs.items()}
    if kwargs.get("obs_type") == "rgb":
        del kwargs["obs_type"]  # The default. The vector environment takes no `obs_type`.
    wrappers = (WrapperSpec("apply_protocol", "zoo_atari.game:apply_protocol", {}),)
    spec = replace(spec, entry_point="zoo_atari.game:AtariGame", kwargs=kwargs, additional_wrappers=wrappers)
    spec.vector_entry_point = "zoo_atari.vector:AtariVectorGame"
    spec.namespace = "ALE"  # A legacy id takes the presets of this namespace too.
    return spec


@hookimpl
def register_environments(register: Callable[[str, Callable[[str], EnvSpec]], None]) -> None:
    # ale-py no longer has the Deterministic ids. Registering them gives an error that names the nearest one it has.
    for pattern in (GAME_PATTERN, "*NoFrameskip-v[04]", "*Deterministic-v4"):
        register(pattern, find_game_spec)
    for name in LEGACY_GAMES.split():
        register(f"{name}-v[04]", find_game_spec)


@hookimpl
def register_presets(register: Callable[[str, str, Mapping[str, Any]], None]) -> None:
    for algorithm, settings in PRESETS.items():
        register(algorithm, GAME_PATTERN, COMMON_SETTINGS | settings)
