"""Migration of format 1 environment records, in which Atari ids implied a different preprocessing protocol."""

import re
from typing import Any

# The games that had an id without the ALE namespace, such as Pong-v4.
LEGACY_GAMES = """
Adventure AirRaid Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling
Boxing Breakout Carnival Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk ElevatorAction Enduro
FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond JourneyEscape Kangaroo Krull KungFuMaster
MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong Pooyan PrivateEye Qbert Riverraid RoadRunner Robotank
Seaquest Skiing Solaris SpaceInvaders StarGunner Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor
YarsRevenge Zaxxon
"""
LEGACY_ID = re.compile(rf"(?:{'|'.join(LEGACY_GAMES.split())})(?:NoFrameskip)?-v[04]")
ATARI_KWARGS = {"fire_reset": False, "reload_rom": True}


def add_atari_kwargs(document: dict[str, Any]) -> None:
    """Write the protocol of format 1 into the unvalidated environment record of `document`, in place."""
    setup = document.get("setup")
    record = (setup if isinstance(setup, dict) else document).get("environment")
    if not isinstance(record, dict) or not isinstance(kwargs := record.get("kwargs", {}), dict):
        return
    env_id = str(record.get("id"))
    if env_id.startswith("ALE/"):
        record["kwargs"] = ATARI_KWARGS | kwargs
    elif LEGACY_ID.fullmatch(env_id) and not _may_be_custom(env_id, record.get("imports")):
        record["kwargs"] = ATARI_KWARGS | {"preprocess": False} | kwargs


def _may_be_custom(env_id: str, imports: Any) -> bool:
    """Whether the id may be a user's own environment, such as Tennis-v0, which takes none of the Atari kwargs."""
    imports_ale = isinstance(imports, list) and "ale_py" in imports
    return env_id.endswith("-v0") and "NoFrameskip" not in env_id and not imports_ale
