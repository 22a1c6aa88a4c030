"""What zoo may assume of an environment. What it can save is read from its methods, in `vector/episode_state.py`."""

from typing import NamedTuple


class Capabilities(NamedTuple):
    """The defaults are those of an unknown environment, which may be expensive or control hardware."""

    has_one_instance: bool = False
    """No second instance can be built."""
    has_cheap_instances: bool = False
    """Any number can be built, in any process."""
    has_episode_seeds: bool = False
    """A seed and the actions fix an episode, and no global generator or hidden timer takes part."""
