"""Searching for settings, and validating the best trial on held-out seeds."""

import importlib.util
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import yaml
from pydantic import Field

from zoo.config.parsing import SettingsSource, format_assignments, format_setting_value
from zoo.envs.config import EnvSource
from zoo.experiments.config import ExperimentConfig, ExperimentConfigRecord, InterruptedExperiment, validate_seeds
from zoo.experiments.executors.base import JobExecutor
from zoo.experiments.executors.factory import open_executor
from zoo.experiments.layout import SEEDS_RECORD, TUNING_RECORD, remove_created_files, require_empty_directory
from zoo.experiments.progress import ProgressReporter, make_progress_reporter
from zoo.experiments.seeds import Experiment, SeedsRecord, Sweep, run_sweeps
from zoo.experiments.statistics import compute_estimate, mean
from zoo.experiments.tuning.objective import Objective
from zoo.storage.commands import format_train_command
from zoo.storage.documents import Document
from zoo.storage.environment.comparison import require_same_environment
from zoo.storage.environment.restoring import EnvOptions
from zoo.storage.run_directory import RunDirectory
from zoo.training.progress import mark_truncated
from zoo.training.run_config import Config, PathLike, select_settings
from zoo.utils.errors import ZooError, missing_extra, name_option
from zoo.utils.files import write_text

if TYPE_CHECKING:
    from zoo.experiments.tuning.space import SearchSpace

BEST_FILE, UNTUNED = "best.yaml", "untuned"
TRIALS, SEEDS, FRESH_SEEDS, FIRST_FRESH_SEED = 30, (0, 1, 2), 5, 100


class TuningRecord(Document):
    setup: ExperimentConfigRecord
    search: dict[str, Any]
    seeds: tuple[int, ...]
    fresh_seeds: tuple[int, ...]
    trials: Annotated[int, Field(ge=1)] | None
    minutes: Annotated[float, Field(gt=0)] | None


@dataclass(frozen=True)
class Tuning:
    """The result of `tune` or `resume_tuning`."""

    path: Path
    """The search's directory."""
    settings: dict[str, Any]
    """The best trial's values for the settings that were searched."""
    trial: int
    """The best trial's number."""
    trials: int
    """The number of trials that ended."""
    tuned: Experiment
    """The runs on the fresh seeds, with the best trial's settings."""
    untuned: Experiment
    """The runs on the fresh seeds, with the untuned settings."""
    objective: Objective
    """The measure by which runs are compared."""
    train_command: str
    """The command that trains with `config`."""

    @property
    def config(self) -> Path:
        """A YAML file for `--config`, with the best trial's values and the user's own."""
        return self.path / BEST_FILE

    @property
    def is_better(self) -> bool:
        """Whether the best trial also beat the untuned settings on the fresh seeds."""
        tuned, untuned = self.objective.compute_value(self.tuned.runs), self.objective.compute_value(self.untuned.runs)
        if tuned is None or len(self.tuned.failures) > len(self.untuned.failures):
            return False
        return untuned is None or self.objective.is_better(tuned, untuned)

    @property
    def verdict(self) -> str:
        """A comparison of the tuned and untuned runs in words, with a warning if the difference may be noise."""
        if self.tuned.path == self.untuned.path:
            return "No trial beat the untuned settings."
        tuned, untuned = self._format_result(self.tuned), self._format_result(self.untuned)
        gains = self._compute_gains()
        wins = f"{sum(gain > 0 for gain in gains)} of {len(gains)}"
        verb = "beats" if self.is_better else "does not beat"
        verdict = f"On fresh seeds, it {verb} the untuned settings: {tuned} against {untuned}, and better on {wins}."
        if self.is_better and gains and (compute_estimate(gains, mean).low or 0) <= 0:
            return f"{verdict}\nThat gap could be chance. More {name_option('fresh_seeds')} would tell."
        return verdict

    def _format_result(self, experiment: Experiment) -> str:
        value = self.objective.compute_value(experiment.runs)
        return "no result" if value is None else self.objective.format_value(value) + mark_truncated(*experiment.runs)

    def _compute_gains(self) -> list[float]:
        """Return the best trial's improvement over the untuned settings, on each seed that has both results."""
        untuned_runs, gains = {run.settings.seed: [run] for run in self.untuned.runs}, []
        for run in self.tuned.runs:
            tuned, untuned = map(self.objective.compute_value, ([run], untuned_runs.get(run.settings.seed, [])))
            if tuned is not None and untuned is not None:
                gains.append(tuned - untuned if self.objective.direction == "maximize" else untuned - tuned)
        return gains


def tune(
    algorithm: str,
    env: EnvSource,
    *,
    search: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    seeds: Iterable[int] | None = None,
    fresh_seeds: Iterable[int] | None = None,
    config: Config = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Search for the highest final return, or with `goal`, for the shortest time to reach it.

    Args:
        algorithm: The algorithm's name.
        env: An environment id, or a function that creates the environment.
        search: Maps settings to lists of choices, or to ranges such as `"log:1e-4..1e-2"`.
        fixed: Settings that are not searched.
        trials: The budget in trials; 30 if `minutes` is not given either.
        minutes: The budget in minutes.
        seeds: The seeds of each trial; by default 0, 1 and 2.
        fresh_seeds: The held-out seeds that validate the best trial; by default five, from 100.
        config: A YAML file or a mapping of the settings from which the search starts.
        out: The output directory. If it already holds this search, the search is resumed.
        jobs: The maximum number of concurrent runs; by default as many as fit on the cores.
        ray: `local`, `auto` or a cluster's `HOST:PORT`, to run the trials as Ray tasks.
        progress: Whether to display progress on stderr.
        **options: Environment options, and settings that are not searched, as for `zoo.train`.
    """
    _require_optuna()
    from zoo.experiments.tuning.space import SearchSpace
    from zoo.experiments.tuning.study import STUDY_FILE, TRIALS_FILE

    if (trials is not None and trials < 1) or (minutes is not None and not 0 < minutes < math.inf):
        raise ZooError("trials and minutes should be above 0.")
    keywords = select_settings(options)
    overrides = SettingsSource(name_option("fixed", "--set"), fixed or {}), SettingsSource("options", keywords)
    base = ExperimentConfig.create(algorithm, env, config, options).with_sources(*overrides)
    pinned = {name.lower() for name in (*(fixed or ()), *keywords)}
    if "seed" in pinned:
        raise ZooError(f"Tuning takes seeds, such as {name_option('seeds', '--seeds ')}0,1,2, not one seed.")
    space = SearchSpace.create(base, pinned, search or {})
    seeds = validate_seeds(SEEDS if seeds is None else seeds)
    unused = (seed for seed in itertools.count(FIRST_FRESH_SEED) if seed not in seeds)
    fresh_seeds = validate_seeds(itertools.islice(unused, FRESH_SEEDS) if fresh_seeds is None else fresh_seeds)
    if shared := set(seeds) & set(fresh_seeds):
        raise ZooError(f"The seed {min(shared)} is not fresh, since the search uses it.")
    budget: dict[str, Any] = {"trials": trials or (None if minutes else TRIALS), "minutes": minutes}
    record = TuningRecord(
        setup=base.to_record(), search=space.to_record(), seeds=seeds, fresh_seeds=fresh_seeds, **budget
    )

    path = None if out is None else Path(out)
    existed = path is not None and path.exists()
    if path and (path / TUNING_RECORD).exists():
        stored = TuningRecord.read(path / TUNING_RECORD)
        require_same_environment(stored.setup.environment, base.env_config, f"Choose another {name_option('out')}.")
        if stored.setup.algorithm.name == base.algorithm.name:  # The stored defaults may have widened its ranges.
            space = SearchSpace.create(
                base.apply_stored_preset(stored.setup, path / TUNING_RECORD), pinned, search or {}
            )
        setup = record.setup.model_copy(update={"preset": stored.setup.preset})
        record = record.model_copy(update={"setup": setup, "search": space.to_record()})
        _require_same_search(path, stored, record)
    elif path:
        require_empty_directory(path)
    with open_executor(jobs, ray, trials or TRIALS) as executor:
        directory = RunDirectory.create(path, base.algorithm.name, base.env_config.name)
        with directory.hold_lock():
            record.write(directory.path / TUNING_RECORD)
            try:
                return _run_search(record, space, directory.path, executor, ray, progress)
            except ZooError:
                if executor.cores_per_run is None and not (directory.path / TRIALS_FILE).exists():
                    remove_created_files(directory.path, [TUNING_RECORD, STUDY_FILE], keeps_directory=existed)
                raise


def resume_tuning(
    tuning: PathLike,
    *,
    env: EnvSource | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    **options: Unpack[EnvOptions],
) -> Tuning:
    """Continue a search that `tune` started, until its budget is spent.

    Args:
        tuning: The search's directory.
        env: The function that creates the environment, if it has no id.
        jobs: The maximum number of concurrent runs; by default as many as fit on the cores.
        ray: `local`, `auto` or a cluster's `HOST:PORT`, to run the trials as Ray tasks.
        progress: Whether to display progress on stderr.
        **options: Environment options, as for `zoo.resume`.
    """
    _require_optuna()
    from zoo.experiments.tuning.space import SearchSpace

    path = Path(tuning)
    record = TuningRecord.read(path / TUNING_RECORD)
    base = ExperimentConfig.restore(record.setup, path / TUNING_RECORD, env, **options)
    unsearched = {name.lower() for name in base.algorithm.settings.model_fields.keys() - record.search.keys()}
    space = SearchSpace.create(base, unsearched, record.search)
    with RunDirectory(path).hold_lock(), open_executor(jobs, ray, record.trials or TRIALS) as executor:
        return _run_search(record, space, path, executor, ray, progress)


def _run_search(
    record: TuningRecord, space: SearchSpace, path: Path, executor: JobExecutor, ray: str | None, progress: bool
) -> Tuning:
    from zoo.experiments.tuning.study import Searcher, make_trial_config, open_study

    base, reporter = space.config, make_progress_reporter(progress)
    objective = Objective(base.get_settings().goal)

    def raise_if_interrupted(signal_number: int | None) -> None:
        if signal_number:
            raise InterruptedExperiment(f"Saved. To go on: {base.format_resume_command(path, ray)}", signal_number)

    reporter.print_line(f"Tuning {base.algorithm.name} on {base.env_config.name}, in {path}")
    ranges = {name: _format_range(entry) for name, entry in record.search.items()}
    reporter.print_line(f"Searching {format_assignments(ranges)}")
    with open_study(path, objective) as study:
        searcher = Searcher(study, space, path, validate_seeds(record.seeds), reporter)
        seconds = record.minutes and 60 * record.minutes
        raise_if_interrupted(searcher.run(executor, record.trials, seconds, 2 * len(record.fresh_seeds)))
        best, trials = searcher.get_best_trial(), len(searcher.get_ended_trials())
    values = space.get_settings_at(best.params)
    best_config = base.with_sources(SettingsSource("tuning", values))
    text = yaml.safe_dump(best_config.user_settings, sort_keys=False, allow_unicode=True)
    write_text(path / BEST_FILE, f"# Trial {best.number} of a search by `zoo tune`.\n{text}")

    seed_count = len(record.fresh_seeds)
    reporter.print_line(f"Checking trial {best.number} against the untuned settings, on {seed_count} fresh seeds")
    is_untuned = best_config.get_settings() == base.get_settings()
    configs = {UNTUNED: base} | ({} if is_untuned else {f"trial-{best.number}": best_config})
    sweeps = [_create_sweep(make_trial_config(configs[name], {}), path / name, record, reporter) for name in configs]
    raise_if_interrupted(run_sweeps(sweeps, executor, reporter))
    train_command = format_train_command(
        base.algorithm.name, record.setup.environment, "--config", path / BEST_FILE, known_kwargs=base.env_config.kwargs
    )
    settings, untuned, tuned = {name: best_config.user_settings[name] for name in values}, sweeps[0], sweeps[-1]
    return Tuning(path, settings, best.number, trials, tuned.experiment, untuned.experiment, objective, train_command)


def _format_range(entry: str | list[Any]) -> str:
    return entry if isinstance(entry, str) else ",".join(map(format_setting_value, entry))


def _create_sweep(base: ExperimentConfig, path: Path, tuning: TuningRecord, reporter: ProgressReporter) -> Sweep:
    record = SeedsRecord(setup=base.to_record(), seeds=tuning.fresh_seeds)
    path.mkdir(exist_ok=True)
    record.write(path / SEEDS_RECORD)
    return Sweep(base, path, record, reporter, label=f"{path.name}, ")


def _require_same_search(path: Path, stored: TuningRecord, record: TuningRecord) -> None:
    """Only the budget and the fresh seeds may change, or the new trials could not be compared with the old."""
    nested = {"algorithm": {"version"}, "environment": True, "preset": True}
    ignored: Any = {"trials": True, "minutes": True, "fresh_seeds": True, "setup": nested}
    old, new = (item.model_dump(mode="json", exclude=ignored) for item in (stored, record))
    old, new = old.pop("setup") | old, new.pop("setup") | new
    if differing := [name.replace("_", " ") for name in old if old[name] not in (None, new[name])]:
        option = name_option("out")
        raise ZooError(f"{path} holds a search that differs in its {differing[0]}. Choose another {option}.")


def _require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("Tuning", "tune")
