"""The hooks that a plugin can implement. Each receives a `register` function to call once per item."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from zoo.registry.algorithm import Algorithm

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

    from zoo.nn.encoders import EncoderFactory

hookspec = pluggy.HookspecMarker("zoo")
hookimpl = pluggy.HookimplMarker("zoo")
"""The decorator that marks a function as the implementation of the hook with its name."""


@hookspec
def register_algorithms(register: Callable[[Algorithm], None]) -> None:
    """Call `register(Algorithm(...))`."""


@hookspec
def register_encoders(register: Callable[[str, EncoderFactory], None]) -> None:
    """Call `register(name, factory)`, where `factory(space)` returns an `nn.Module`."""


@hookspec
def register_environments(register: Callable[[str, Callable[[str], EnvSpec]], None]) -> None:
    """Call `gymnasium.register` here. Or `register(pattern, find)`, where `find(id)` returns an `EnvSpec`."""


@hookspec
def register_presets(register: Callable[[str, str, Mapping[str, Any]], None]) -> None:
    """Call `register(algorithm, pattern, settings)`, for the environment ids that match the pattern."""


@hookspec
def register_callbacks(register: Callable[[Callable[[], Any]], None]) -> None:
    """Call `register(factory)`, where `factory()` returns a `Callback` for one run."""


ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "algorithms": (Algorithm,),
    "encoders": (str, Callable),
    "environments": (str, Callable),
    "presets": (str, str, Mapping),
    "callbacks": (Callable,),
}
"""The types that each hook's `register` takes."""
