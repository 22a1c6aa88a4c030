"""What a caller asks to train, and the precedence of its settings. It needs no torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from zoo.config.fields import Category
from zoo.config.parsing import SettingsSource, get_setting_names, merge_settings, read_mapping
from zoo.config.settings import Settings
from zoo.envs.config import EnvConfig, EnvSource
from zoo.hub.locate import AgentName, locate_agent
from zoo.registry.algorithm import Algorithm
from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import AgentConfig
from zoo.storage.environment.restoring import EnvOptions, inherit_environment, make_env_config
from zoo.utils.errors import ZooError

PathLike = str | os.PathLike[str]
Config = PathLike | Mapping[str, Any] | Sequence[SettingsSource] | None


@dataclass(frozen=True)
class RunConfig:
    """A run as requested, whose settings may be `auto`. `resolve_plan` turns it into a `Plan`. It can be pickled."""

    algorithm: Algorithm
    env_config: EnvConfig
    sources: tuple[SettingsSource, ...] = ()
    """The user's settings. Later sources override earlier ones."""
    start_from: Path | None = None
    render_mode: str | None = None
    ray_address: str | None = None

    @classmethod
    def from_arguments(
        cls,
        algorithm: str,
        env: EnvSource,
        config: Config = None,
        start_from: AgentName | None = None,
        **options: Any,
    ) -> RunConfig:
        """Take the arguments of `zoo.train`. `options` are `EnvOptions`, and settings that override `config`."""
        env_options = {name: value for name, value in options.items() if name in EnvOptions.__optional_keys__}
        env_config = replace(make_env_config(env, **cast(EnvOptions, env_options)), refuses_running_statistics=True)
        if isinstance(config, str | os.PathLike):
            config = [SettingsSource(str(config), read_mapping(Path(config)))]
        elif isinstance(config, Mapping):
            config = [SettingsSource("config", config)]
        if agent := None if start_from is None else locate_agent(start_from):
            env_config = inherit_environment(
                AgentConfig.from_directory(agent).environment, env_config, "wrappers" in options
            )
        sources = *(config or ()), SettingsSource("options", select_settings(options))
        return cls(get_registry().get_algorithm(algorithm), env_config, sources, agent)

    def with_sources(self, *sources: SettingsSource) -> RunConfig:
        """Return a copy in which `sources` override all other settings."""
        return replace(self, sources=(*self.sources, *sources))

    def get_preset_sources(self) -> list[SettingsSource]:
        """Return the presets that match the environment. A wrapper voids their `reward_scale`: it may change units."""
        presets = get_registry().get_preset_sources(self.algorithm, self.env_config.name)
        return [_drop_settings(each, {"reward_scale"}) for each in presets] if self.env_config.wrappers else presets

    def get_sources(self) -> list[SettingsSource]:
        """Return the presets, the start agent's settings and `sources`, in rising precedence."""
        return [*self.get_preset_sources(), *self.get_agent_sources(), *self.sources]

    def get_agent_sources(self) -> list[SettingsSource]:
        """Return the settings that the run inherits from its start agent, if it has one."""
        if not self.start_from:
            return []
        schema, agent, name = self.algorithm.settings, AgentConfig.from_directory(self.start_from), self.algorithm.name
        if agent.algorithm.name != name:
            raise ZooError(f"{self.start_from} is a {agent.algorithm.name} agent, so {name} can't start from it.")
        settings = agent.parse_settings()
        defaults = schema(steps=settings.steps)
        # These followed the length of the agent's run, so they follow this one's: it might end within that warm-up.
        derived_names = {"warmup_steps", "updates_per_step"} & schema.get_derived_names()
        dropped = {each for each in derived_names if getattr(settings, each) == getattr(defaults, each)}
        inherited = SettingsSource(str(self.start_from), agent.get_complete_settings())
        return [_drop_settings(inherited, dropped | schema.get_names(Category.RUN))]

    def merge_settings(self) -> Settings:
        """Merge `get_sources` over the algorithm's defaults."""
        settings, chosen = merge_settings(self.algorithm.settings, self.get_sources()), get_setting_names(self.sources)
        # Turning evaluation off promises one instance of a custom environment, whatever a preset says.
        allows_one_env = settings.eval_every == 0 and not self.env_config.capabilities.has_cheap_instances
        settings = settings.adapt_to_run(allows_one_env, chosen)
        require_step_per_env(settings.steps, settings.n_envs)
        return settings


def require_step_per_env(steps: int, n_envs: int) -> None:
    if steps < n_envs:
        raise ZooError(f"steps is {steps}, which is less than one for each of {n_envs} n_envs.")


def select_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `zoo.train` that are settings and have a value."""
    names = options.keys() - EnvOptions.__optional_keys__
    return {name: value for name, value in options.items() if name in names and value is not None}


def _drop_settings(source: SettingsSource, names: set[str]) -> SettingsSource:
    return source._replace(values={name: value for name, value in source.values.items() if name not in names})
