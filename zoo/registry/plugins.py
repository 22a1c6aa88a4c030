"""Plugin discovery, and lookup of what the plugins register."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

from zoo.registry import hooks
from zoo.registry.algorithm import Algorithm
from zoo.utils.errors import ZooError, match_name, name_option

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

    from zoo.config.parsing import SettingsSource
    from zoo.nn.encoders import EncoderFactory

logger = logging.getLogger("zoo")

user_encoders: dict[str, EncoderFactory] = {}


def register_encoder(name: str, factory: "EncoderFactory") -> None:  # noqa: UP037  # For inspect.signature.
    """Register an observation encoder, which the setting `encoder=name` selects.

    Args:
        name: The value of the setting `encoder`.
        factory: Takes the observation space, and returns an `nn.Module` that maps a batch to `[batch, features]`.
    """
    user_encoders[name] = factory


@dataclass
class Plugin:
    """A discovered plugin. If `error` is set, all of its registrations are ignored."""

    name: str
    distribution: str
    version: str
    error: str | None = None
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager("zoo"))
    _registered: dict[str, list[tuple[Any, ...]]] = field(default_factory=dict)

    def load(self, load_module: Callable[[], Any]) -> Plugin:
        """Import the module and validate its hooks. Each plugin has its own manager, which isolates its errors."""
        with self._record_errors():
            self.manager.add_hookspecs(hooks)
            self.manager.register(load_module(), self.name)
            self.manager.check_pending()
        return self

    def implements(self, kind: str) -> bool:
        return bool(getattr(self.manager.hook, f"register_{kind}").get_hookimpls())

    def get_registrations(self, kind: str) -> list[tuple[Any, ...]]:
        """Return the arguments of each call to `register` in the hook `register_<kind>`, which runs on first use."""
        if kind not in self._registered and not self.error:
            self._registered[kind], types = [], hooks.ARGUMENTS[kind]

            def register(*values: Any) -> None:
                if len(values) != len(types) or not all(map(isinstance, values, types, strict=True)):
                    raise TypeError(f"register in register_{kind} takes ({', '.join(t.__name__ for t in types)})")
                self._registered[kind].append(values)

            with self._record_errors():
                getattr(self.manager.hook, f"register_{kind}")(register=register)
        return [] if self.error else self._registered[kind]

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error = format_exception_line(error)
            logger.warning("Skipping the plugin %s of %s: %s", self.name, self.distribution, self.error)


class PluginRegistry:
    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self._has_callbacks = True
        read_metadata = cache(lambda dist: (dist.name, dist.version))  # Each read parses the metadata again.
        ordered = sorted(entry_points, key=lambda each: each.name)
        self.plugins = [Plugin(each.name, *read_metadata(each.dist)).load(each.load) for each in ordered]

    def register_module(self, module: ModuleType) -> None:
        """Register a module that the user imports as a plugin, if it has hooks and is not registered yet."""
        if not any(plugin.manager.is_registered(module) for plugin in self.plugins):
            plugin = Plugin(module.__name__, module.__name__, "local").load(lambda: module)
            if plugin.error or plugin.manager.get_hookcallers(module):
                self.plugins.append(plugin)

    def get_algorithm_names(self) -> list[str]:
        return sorted({algorithm.name for _, (algorithm,) in self._list_registrations("algorithms")})

    def get_algorithm(self, name: str) -> Algorithm:
        return self.get_provider(name)[1]

    def get_provider(self, name: str) -> tuple[Plugin, Algorithm]:
        name = match_name(name, self.get_algorithm_names(), "algorithm", "`zoo list` shows those installed.")
        [(plugin, (algorithm,))] = self._find_unique("algorithm", name, lambda each: each.name == name)
        return plugin, algorithm

    def find_algorithms_for(self, action_kind: str, is_bounded: bool) -> list[str]:
        registrations = self._list_registrations("algorithms")
        return sorted({each.name for _, (each,) in registrations if each.supports_actions(action_kind, is_bounded)})

    def get_encoder(self, name: str, hint: str = "") -> EncoderFactory:
        names = {*user_encoders, *(known for _, (known, _) in self._list_registrations("encoders"))}
        name = match_name(name, names, "encoder", hint or f"Add {name_option('imports', '--import')} for a custom one.")
        factories = [factory for _, (_, factory) in self._find_unique("encoder", name, lambda known: known == name)]
        return user_encoders.get(name) or factories[0]

    def get_environment(self, env_id: str) -> EnvSpec | None:
        """Return the spec from the plugin whose pattern matches `env_id`, if there is one."""
        matches = self._find_unique("environment", env_id, lambda pattern: fnmatchcase(env_id.lower(), pattern.lower()))
        return next((find_spec(env_id) for _, (_, find_spec) in matches), None)

    def get_presets(self, algorithm: Algorithm) -> list[tuple[str, SettingsSource]]:
        """Return each preset's pattern and settings: the algorithm's own, then those from other plugins."""
        from zoo.config.parsing import SettingsSource, read_mapping  # `zoo list` must not import yaml.

        file_values = read_mapping(algorithm.presets) if algorithm.presets else {}
        if invalid := [pattern for pattern, values in file_values.items() if not isinstance(values, dict)]:
            raise ZooError(f"{algorithm.presets}: {invalid[0]!r} should be an environment id that maps to settings.")
        presets = [
            (pattern, f"{algorithm.presets}, {pattern}", values)
            for key, values in file_values.items()
            for pattern in re.split(r",\s+", key)
        ]
        for plugin, (name, pattern, values) in self._list_registrations("presets"):
            if name == algorithm.name:
                presets.append((pattern, f"{plugin.distribution}'s preset for {pattern}", values))
        return [(pattern, SettingsSource(source, values)) for pattern, source, values in presets]

    def get_preset_sources(self, algorithm: Algorithm, env_id: str) -> list[SettingsSource]:
        """Return the presets that match `env_id`. An id with no namespace also matches with that of its spec."""
        names = [env_id]
        with suppress(ZooError):  # The plugin's simulator is not installed.
            if "/" not in env_id and (spec := self.get_environment(env_id)) and spec.namespace:
                names.append(f"{spec.namespace}/{env_id}")
        presets = self.get_presets(algorithm)
        return [source for pattern, source in presets if any(fnmatchcase(name, pattern) for name in names)]

    def create_callbacks(self) -> list[Any]:
        """Create the plugins' callbacks for one run. A factory that raises is skipped with a warning."""
        callbacks = []
        for plugin, (factory,) in self._list_registrations("callbacks") if self._has_callbacks else ():
            try:
                callbacks.append(factory())
            except Exception as error:
                logger.warning("Skipping a callback of %s: %s", plugin.distribution, format_exception_line(error))
        return callbacks

    @contextmanager
    def suppress_callbacks(self) -> Iterator[None]:
        """Disable the plugins' callbacks, for internal runs that an experiment tracker must not record."""
        previous, self._has_callbacks = self._has_callbacks, False
        try:
            yield
        finally:
            self._has_callbacks = previous

    def _list_registrations(self, kind: str) -> list[tuple[Plugin, tuple[Any, ...]]]:
        return [(plugin, values) for plugin in self.plugins for values in plugin.get_registrations(kind)]

    def _find_unique(self, kind: str, name: str, predicate: Callable[[Any], bool]) -> list[tuple[Plugin, Any]]:
        """Return the registration whose first argument satisfies `predicate`, or none. Several are an error."""
        matches = [(plugin, values) for plugin, values in self._list_registrations(f"{kind}s") if predicate(values[0])]
        if len(matches) > 1:
            both = " and ".join(f"{plugin.distribution} {plugin.version}" for plugin, _ in matches)
            raise ZooError(f"The {kind} {name!r} is registered by both {both}. Uninstall or rename one.")
        return matches


@cache
def get_registry() -> PluginRegistry:
    """Return the registry of installed plugins. `ZOO_PLUGINS=a,b` loads only those."""
    entry_points = metadata.entry_points(group="zoo")
    if (variable := os.environ.get("ZOO_PLUGINS")) is None:
        return PluginRegistry(entry_points)
    names = set(variable.replace(",", " ").split())
    if unknown := ", ".join(sorted(names - entry_points.names)):
        logger.warning("ZOO_PLUGINS names %s, but the plugins are: %s.", unknown, ", ".join(sorted(entry_points.names)))
    return PluginRegistry(entry_point for entry_point in entry_points if entry_point.name in names)


def format_exception_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
