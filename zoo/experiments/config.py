"""The configuration that all runs of an experiment share, and its stored form."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

from zoo.config.fields import parse_count
from zoo.config.parsing import SettingsSource, get_setting_names, merge_settings
from zoo.config.settings import Settings
from zoo.envs.config import EnvSource
from zoo.experiments.executors.jobs import Job
from zoo.experiments.layout import TUNING_RECORD
from zoo.storage.agent_config import AlgorithmRecord, EnvRecord
from zoo.storage.commands import format_command, get_rebuild_options
from zoo.storage.documents import Record
from zoo.storage.environment.comparison import require_same_environment
from zoo.storage.environment.recording import describe_env_config, make_env_record
from zoo.storage.environment.restoring import EnvOptions, restore_env_config
from zoo.training.run_config import Config, RunConfig
from zoo.utils.errors import ZooError


class ExperimentConfigRecord(Record):
    algorithm: AlgorithmRecord
    environment: EnvRecord
    settings: dict[str, Any]
    preset: dict[str, Any] | None = None


class ExperimentConfig(RunConfig):
    """A `RunConfig` without a seed, whose `sources` are validated and collapsed into one source of JSON values."""

    @classmethod
    def create(cls, algorithm: str, env: EnvSource, config: Config, options: dict[str, Any]) -> Self:
        """Take the arguments of `zoo.train`, and validate the settings."""
        return cls.from_arguments(algorithm, env, config, **options).with_sources()  # type: ignore[return-value]

    @classmethod
    def restore(
        cls,
        record: ExperimentConfigRecord,
        path: Path,
        env: EnvSource | None,
        start_from: Path | None = None,
        **options: Unpack[EnvOptions],
    ) -> Self:
        """Rebuild the config from `record`, which was read from `path`. Jobs get their `start_from` separately."""
        env_config = restore_env_config(record.environment, env, options)
        require_same_environment(record.environment, env_config)
        config = cls(record.algorithm.get_installed(), env_config)
        return config.with_sources(SettingsSource(str(path), record.settings)).apply_stored_preset(
            record, path, start_from
        )

    def apply_stored_preset(self, record: ExperimentConfigRecord, path: Path, start_from: Path | None = None) -> Self:
        """Pin the recorded preset if the installed one differs, so that the remaining runs match the earlier ones."""
        # A stored experiment may have a wrapper that is rejected in a new one.
        stored = replace(self, env_config=replace(self.env_config, refuses_running_statistics=False))
        if record.preset is None or record.preset == (current := self.get_preset_values()):
            return stored
        sources = [SettingsSource(str(path), values) for values in (record.preset, record.settings)]
        defaults = merge_settings(self.algorithm.settings, sources).model_dump(mode="json")
        values = {name: defaults[name] for name in current} | record.preset
        # A pinned value outranks the start agent's, as a preset must not.
        inherited_names = get_setting_names(replace(self, start_from=start_from).get_agent_sources())
        return stored.with_sources(
            SettingsSource(str(path), {name: values[name] for name in values if name not in inherited_names})
        )

    def with_sources(self, *sources: SettingsSource) -> Self:
        names = get_setting_names([*self.sources, *sources]) - {"seed"}
        return replace(self, sources=(SettingsSource("settings", self._dump_settings(names, *sources)),))

    @property
    def user_settings(self) -> dict[str, Any]:
        """The settings that the user gave, which override the preset."""
        return dict(self.sources[0].values) if self.sources else {}

    def get_settings(self, *overrides: SettingsSource) -> Settings:
        """Merge the settings as requested. Unlike `merge_settings`, this doesn't adapt them to a run."""
        return merge_settings(self.algorithm.settings, [*self.get_sources(), *overrides])

    def get_preset_values(self) -> dict[str, Any]:
        """Return the settings that the preset supplies, including any that a wrapper voids, as JSON values."""
        unwrapped = replace(self, env_config=replace(self.env_config, wrappers=()))
        return unwrapped._dump_settings(get_setting_names(unwrapped.get_preset_sources()) - self.user_settings.keys())

    def _dump_settings(self, names: set[str], *overrides: SettingsSource) -> dict[str, Any]:
        values = self.get_settings(*overrides).model_dump(mode="json")
        return {name: value for name, value in values.items() if name.lower() in names}

    def to_record(self) -> ExperimentConfigRecord:
        algorithm, environment = AlgorithmRecord.from_algorithm(self.algorithm), make_env_record(self.env_config)
        settings, preset = self.user_settings, self.get_preset_values()
        return ExperimentConfigRecord(algorithm=algorithm, environment=environment, settings=settings, preset=preset)

    def create_job(self, label: str, directory: Path, seed: int, start_from: Path | None = None, **fields: Any) -> Job:
        """Create the job for `seed`. `fields` are further fields of `Job`."""
        # Concurrent runs would contend for one GPU, so they use it only on request.
        source = SettingsSource("config", {"device": "cpu", **self.user_settings, "seed": seed})
        return Job(label, directory, RunConfig(self.algorithm, self.env_config, (source,), start_from), **fields)

    @property
    def env_options(self) -> list[str] | None:
        """The command-line options that rebuild the environment, or None if only Python can."""
        return get_rebuild_options(describe_env_config(self.env_config), self.env_config.kwargs)

    def format_resume_command(self, directory: Path, ray_address: str | None) -> str:
        options, ray_options = self.env_options, ["--ray", ray_address] * bool(ray_address)
        function = "resume_tuning" if (directory / TUNING_RECORD).exists() else "resume_seeds"
        return format_command(function if options is None else "resume", directory, options, *ray_options)


class InterruptedExperiment(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended an experiment, after its runs had been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def validate_seeds(seeds: Iterable[int]) -> tuple[int, ...]:
    try:
        parsed = tuple(map(parse_count, seeds))
    except TypeError, ValueError:
        raise ZooError("seeds should be a list of whole numbers, such as [1, 2, 3].") from None
    if not parsed or min(parsed) < 0 or len(set(parsed)) < len(parsed):
        raise ZooError("Give at least one seed, with none negative or repeated.")
    return parsed
