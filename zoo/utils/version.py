"""The installed version of zoo."""

from functools import cache
from importlib import metadata

DISTRIBUTION = "zoo-rl"


@cache
def get_installed_version() -> str:
    return metadata.version(DISTRIBUTION)
