"""Training one configuration with several seeds."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from zoo.config.parsing import SettingsSource
from zoo.envs.config import EnvSource
from zoo.experiments.config import ExperimentConfig, ExperimentConfigRecord, InterruptedExperiment, validate_seeds
from zoo.experiments.executors.base import JobExecutor
from zoo.experiments.executors.factory import open_executor
from zoo.experiments.executors.jobs import Ended, Event, Job, Started
from zoo.experiments.layout import SEEDS_RECORD, get_seed_directory, remove_created_files, require_empty_directory
from zoo.experiments.progress import ProgressReporter, make_progress_reporter
from zoo.hub.locate import AgentName
from zoo.storage.agent_config import CONFIG, CRITIC, WEIGHTS
from zoo.storage.documents import Document
from zoo.storage.environment.restoring import EnvOptions
from zoo.storage.run_directory import LOCK, RunDirectory, find_local_runs
from zoo.training.run import Callback, Run
from zoo.training.run_config import Config, PathLike
from zoo.utils.errors import ZooError, name_option

START_AGENT = "start"

logger = logging.getLogger("zoo")


class SeedsRecord(Document):
    setup: ExperimentConfigRecord
    seeds: tuple[int, ...]
    started_from_agent: bool = False
    new_total: int | None = None
    """The steps that `zoo resume --steps` asked for, which some seeds' own records may not hold yet."""


@dataclass
class Experiment:
    """The result of `train_seeds` or `resume_seeds`."""

    path: Path
    """The directory that holds each seed's run, as `seed-N`."""
    runs: list[Run] = field(default_factory=list)
    """The runs that succeeded, in the order of their seeds."""
    failures: dict[int, str] = field(default_factory=dict)
    """Each failed seed's message or traceback."""


class SeedsError(ZooError):
    """Some seeds failed. It is raised once the others have finished, and `experiment` holds the results."""

    def __init__(self, message: str, experiment: Experiment) -> None:
        super().__init__(message)
        self.experiment = experiment


def train_seeds(
    algorithm: str,
    env: EnvSource,
    seeds: Iterable[int],
    *,
    config: Config = None,
    out: PathLike | None = None,
    start_from: AgentName | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
    **options: Any,
) -> Experiment:
    """Train one run for each seed, concurrently, in `out/seed-N`.

    Args:
        algorithm: The algorithm's name.
        env: An environment id, or a function that creates the environment.
        seeds: Distinct, non-negative seeds.
        config: A YAML file or a mapping of settings.
        out: The output directory; by default a new one under `runs/`.
        start_from: An agent whose weights and settings every run starts from.
        jobs: The maximum number of concurrent runs; by default as many as fit on the cores.
        ray: `local`, `auto` or a cluster's `HOST:PORT`, to run the seeds as Ray tasks.
        callbacks: Callbacks, of which each run gets its own copy.
        progress: Whether to display progress on stderr.
        **options: Settings and environment options, as for `zoo.train`.

    Raises:
        SeedsError: If some seeds failed, once the others have finished.
    """
    if options.get("seed") is not None:
        raise ZooError("Give seed or seeds, not both.")
    seeds = validate_seeds(seeds)
    base = ExperimentConfig.create(algorithm, env, config, options | {"start_from": start_from})
    agent, base = base.start_from, replace(base, start_from=None)  # The jobs start from the experiment's copy.
    record = SeedsRecord(setup=base.to_record(), seeds=seeds, started_from_agent=agent is not None)
    if out is not None:
        require_empty_directory(Path(out))
    with open_executor(jobs, ray, len(seeds)) as executor:
        existed = out is not None and Path(out).exists()
        directory = RunDirectory.create(None if out is None else Path(out), base.algorithm.name, base.env_config.name)
        with directory.hold_lock():
            require_empty_directory(directory.path)
            try:
                if agent:
                    (directory.path / START_AGENT).mkdir()
                    for name in (CONFIG, WEIGHTS, *[CRITIC] * (agent / CRITIC).is_file()):
                        shutil.copyfile(agent / name, directory.path / START_AGENT / name)
                record.write(directory.path / SEEDS_RECORD)
                sweep = Sweep(base, directory.path, record, make_progress_reporter(progress), callbacks)
                return _complete_sweep(sweep, executor, ray)
            finally:
                if not find_local_runs(directory.path):
                    names = [SEEDS_RECORD, START_AGENT, *(get_seed_directory(Path(), seed).name for seed in seeds)]
                    remove_created_files(directory.path, names, keeps_directory=existed)


def resume_seeds(
    experiment: PathLike,
    *,
    steps: int | None = None,
    env: EnvSource | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
    **options: Unpack[EnvOptions],
) -> Experiment:
    """Run the unfinished seeds of an experiment that `train_seeds` started.

    Args:
        experiment: The experiment's directory.
        steps: A new total number of steps for every seed.
        env: The function that creates the environment, if it has no id.
        jobs: The maximum number of concurrent runs; by default as many as fit on the cores.
        ray: `local`, `auto` or a cluster's `HOST:PORT`, to run the seeds as Ray tasks.
        callbacks: Callbacks, of which each run gets its own copy.
        progress: Whether to display progress on stderr.
        **options: Environment options, as for `zoo.resume`.
    """
    path = Path(experiment)
    record = SeedsRecord.read(path / SEEDS_RECORD)
    start_from = path / START_AGENT if record.started_from_agent else None
    base = ExperimentConfig.restore(record.setup, path / SEEDS_RECORD, env, start_from, **options)
    with RunDirectory(path).hold_lock():
        if steps is not None:
            total = base.get_settings(SettingsSource(name_option("steps"), {"steps": steps})).steps
            if (max_step := max((run.read_record().step for run in find_local_runs(path)), default=0)) > total:
                raise ZooError(f"{name_option('steps')} is the new total, and a seed is already at step {max_step:,}.")
            record = record.model_copy(update={"new_total": total})
            record.write(path / SEEDS_RECORD)
        sweep = Sweep(base, path, record, make_progress_reporter(progress), callbacks)
        with open_executor(jobs, ray, len(sweep.jobs)) as executor:
            return _complete_sweep(sweep, executor, ray)


def _read_derived_settings(base: ExperimentConfig, path: Path) -> dict[str, Any]:
    """Return a started seed's defaults that followed `steps`, so that a new total gives the other seeds the same."""
    for run in find_local_runs(path):
        with suppress(ZooError):  # Its job reports the corrupt file.
            names = base.algorithm.settings.get_derived_names()
            return {name: value for name, value in run.read_settings().items() if name in names}
    return {}


class Sweep:
    """The jobs that an experiment still needs, and their results."""

    def __init__(
        self,
        base: ExperimentConfig,
        path: Path,
        record: SeedsRecord,
        reporter: ProgressReporter,
        callbacks: Iterable[Callback] = (),
        label: str = "",
    ) -> None:
        if record.new_total:
            values = _read_derived_settings(base, path) | {"steps": record.new_total}
            base = base.with_sources(SettingsSource(str(path / SEEDS_RECORD), values))
        self.base, self.path, self.seeds, self.reporter = base, path, validate_seeds(record.seeds), reporter
        self.jobs: dict[Job, int] = {}
        self._runs: dict[int, Run] = {}
        self._failures: dict[int, str] = {}
        self._is_unstarted = not find_local_runs(path)
        start_from = path / START_AGENT if record.started_from_agent else None
        callback_list = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        fields: dict[str, Any] = {"callbacks": callback_list, "new_total": record.new_total}
        for seed in self.seeds:
            directory = RunDirectory(get_seed_directory(path, seed))
            run = self._load_finished_run(directory)
            if run and record.new_total in (None, run.settings.steps):
                self._runs[seed] = run
            else:
                self.jobs[base.create_job(f"{label}seed {seed}", directory.path, seed, start_from, **fields)] = seed

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.path, [self._runs[seed] for seed in self.seeds if seed in self._runs], self._failures)

    def handle_event(self, job: Job, event: Event) -> None:
        if isinstance(event, Started):
            self._is_unstarted = False
        elif isinstance(event, Ended) and event.run:
            self._runs[self.jobs[job]] = run = event.run
            score = f": return {run.score.summary()}" if run.score else ""
            self.reporter.print_line(f"{job.directory} is done{score}")
        elif isinstance(event, Ended) and event.failure:
            if event.is_user_error and self._is_unstarted:
                raise ZooError(event.failure)  # Every seed would fail with the same error.
            is_new = event.failure not in self._failures.values()
            self._failures[self.jobs[job]] = event.failure
            logger.error("%s failed%s", job.directory, f": {event.failure}" if is_new else " in the same way.")

    def _load_finished_run(self, directory: RunDirectory) -> Run | None:
        if not directory.exists:
            _clear_incomplete_run(directory)
            return None
        try:
            record = directory.read_record()
            settings = self.base.get_settings(SettingsSource(str(directory.config), directory.read_settings()))
        except ZooError:
            return None  # Its job reports the corrupt file, and the other seeds continue.
        if record.status != "finished":
            return None
        run = Run(directory.path, record.algorithm.name, record.environment.name, settings, record.step, record.seconds)
        run.score, run.reached_goal, run.env_options = record.score, record.reached_goal, self.base.env_options
        return run


def run_sweeps(sweeps: Sequence[Sweep], executor: JobExecutor, reporter: ProgressReporter) -> int | None:
    """Run the jobs of all `sweeps`. Return the number of the signal that interrupted them, if any."""
    owners = {job: sweep for sweep in sweeps for job in sweep.jobs}
    pending = iter(owners)
    return executor.run(lambda: next(pending, None), lambda job, event: owners[job].handle_event(job, event), reporter)


def _clear_incomplete_run(directory: RunDirectory) -> None:
    """Empty a directory whose process was killed between writing a run's first two files."""
    paths = [path for path in directory.path.glob("*") if path.name != LOCK]
    if all(path == directory.config or path.name.startswith(".partial-") for path in paths):
        for path in paths:
            path.unlink()


def _complete_sweep(sweep: Sweep, executor: JobExecutor, ray: str | None) -> Experiment:
    base, path, total = sweep.base, sweep.path, len(sweep.seeds)
    if sweep.jobs:
        count = f"{len(sweep.jobs)} of {total} seeds" if len(sweep.jobs) < total else f"{total} seed{'s' * (total > 1)}"
        sweep.reporter.print_line(f"Training {base.algorithm.name} on {base.env_config.name}, {count}, in {path}")
    signal_number = run_sweeps([sweep], executor, sweep.reporter)
    experiment, resume = sweep.experiment, base.format_resume_command(sweep.path, ray)
    has_runs, done = bool(find_local_runs(sweep.path)), f"{len(experiment.runs)} of {total} seeds are done"
    if signal_number:
        message = f"Saved; {done}. To go on: {resume}" if has_runs else "Interrupted."
        raise InterruptedExperiment(message, signal_number)
    if len(experiment.runs) < total:
        remedy = f"To try the rest again: {resume}" if has_runs else "None could start."
        raise SeedsError(f"{done}. {remedy}", experiment)
    return experiment
