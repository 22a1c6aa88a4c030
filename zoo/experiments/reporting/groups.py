"""Reading run directories, and grouping the runs that differ only in their seed."""

import logging
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.config.fields import Category
from zoo.config.parsing import format_setting_value
from zoo.config.settings import Settings
from zoo.experiments.layout import SEEDS_RECORD
from zoo.experiments.statistics import Estimate, compute_estimate, interquartile_mean, mean
from zoo.storage.agent_config import RUN_RECORD
from zoo.storage.commands import format_env_arguments
from zoo.storage.metrics import EVAL_RETURN, EVAL_TRUNCATED, RETURN_LAST_100, SECONDS, STEP, Row, read_metrics
from zoo.storage.run_directory import RunDirectory, RunRecord
from zoo.utils.errors import ZooError

# These change how a run is monitored, not what it learns or how fast.
POOLED_SETTINGS = {"seed", *Settings.get_names(Category.EVALUATION), *Settings.get_names(Category.LOGGING)}
MAX_LABEL_SETTINGS = 2

logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class RunLogs:
    """The record, settings and metrics of one run."""

    path: Path
    record: RunRecord
    seed: str
    settings: dict[str, str]
    """The settings and environment options, as command-line text. Reading them needs no plugin."""
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> RunLogs:
        directory = RunDirectory(path)
        record, values = directory.read_record(), directory.read_settings()
        names = [name for name in values if name not in POOLED_SETTINGS]
        settings = {format_setting_value(name): _format_value(values[name]) for name in names}
        env = record.environment
        arguments = format_env_arguments(env)
        extras = {
            "--env-kwarg": shlex.join(arguments[name] for name in sorted(arguments)),
            "--wrapper": " ".join(env.wrappers),
            "--max-episode-steps": str(env.max_episode_steps or ""),
            "--from": "an agent" * record.started_from_agent,
        }
        settings |= {name: format_setting_value(text) for name, text in extras.items() if text}
        rows = [row for row in read_metrics(directory.metrics) if _has_value(row, STEP) and _has_value(row, SECONDS)]
        return cls(path, record, _format_value(values.get("seed", "")), settings, rows)

    @property
    def is_finished(self) -> bool:
        return self.record.status == "finished"

    @property
    def is_truncated(self) -> bool:
        """Whether `score` includes episodes that had not ended."""
        if self.record.score and self.record.status in ("finished", "stopped"):
            return bool(self.record.score.cut_episodes)
        return any(row.get(EVAL_TRUNCATED, 0) > 0 for row in self.get_rows_with(EVAL_RETURN)[-1:])

    @cached_property
    def score(self) -> float | None:
        """The final score if there is one, else the latest evaluation return, else the recent training return."""
        if self.record.score and self.record.status in ("finished", "stopped"):
            return self.record.score.mean_return
        rows = (row[column] for column in (EVAL_RETURN, RETURN_LAST_100) for row in self.get_rows_with(column)[-1:])
        return next(rows, None)

    def get_rows_with(self, column: str) -> list[Row]:
        return [row for row in self.rows if _has_value(row, column)]

    @property
    def steps(self) -> int:
        return int(max([self.record.step, *(row[STEP] for row in self.rows[-1:])]))

    @property
    def seconds(self) -> float:
        return max([self.record.seconds, *(row[SECONDS] for row in self.rows[-1:])])


@dataclass
class Group:
    """Runs of one algorithm, on one environment, with the same settings."""

    algorithm: str
    env: str
    settings: dict[str, str]
    runs: list[RunLogs] = field(default_factory=list, repr=False)
    label: str = ""
    identity: Hashable = field(default=None, repr=False)
    """Distinguishes environments with equal names and `settings`. It contains digests, so it is never printed."""

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None]

    @cached_property
    def mean(self) -> Estimate | None:
        return compute_estimate(self.scores, mean) if self.scores else None

    @cached_property
    def iqm(self) -> Estimate | None:
        return compute_estimate(self.scores, interquartile_mean) if self.scores else None

    @property
    def is_truncated(self) -> bool:
        return any(run.is_truncated for run in self.runs)


def read_groups(paths: Iterable[Path]) -> list[Group]:
    batches: dict[tuple[Any, ...], list[RunLogs]] = {}
    all_runs = _read_runs(paths)
    # An experiment's seeds are of one task, even where some are too old to have a fingerprint.
    format_1_experiments = {_find_experiment(run) for run in all_runs if not run.record.environment.fingerprint} - {
        None
    }
    for run in all_runs:
        kind = run.record.algorithm.name, run.record.environment.name, tuple(run.settings.items())
        experiment = _find_experiment(run)
        identity = None if experiment in format_1_experiments else _get_identity(run, includes_secrets=not experiment)
        batches.setdefault((*kind, experiment, identity), []).append(run)
    groups: list[Group] = []
    for (algorithm, env, settings, *_), runs in batches.items():
        # Repeated seeds mean a rerun of the experiment, perhaps with changed code, not additional samples.
        seeds, new = {run.seed for run in runs}, Group(algorithm, env, dict(settings), identity=_get_identity(runs[0]))
        key = algorithm, env, new.settings, new.identity
        matching = (each for each in groups if (each.algorithm, each.env, each.settings, each.identity) == key)
        group = next((each for each in matching if seeds.isdisjoint(run.seed for run in each.runs)), new)
        groups += [new] if group is new else []
        group.runs += runs
    for env in dict.fromkeys(group.env for group in groups):
        _assign_labels([group for group in groups if group.env == env])
    for group in groups:
        if len({run.seed for run in group.runs}) < len(group.runs):
            logger.warning("Some runs of %s share a seed, so its intervals are too narrow.", group.label)
    return groups


def find_differing_settings(groups: Sequence[Group]) -> list[str]:
    """Return the settings whose values differ, among the groups that have them."""
    names = dict.fromkeys(name for group in groups for name in group.settings)

    def count_values(name: str) -> int:
        return len({group.settings.get(name) for group in groups if name in group.settings or name.startswith("--")})

    return [name for name in names if count_values(name) > 1]


def _read_runs(paths: Iterable[Path]) -> list[RunLogs]:
    directories: dict[Path, Path] = {}
    for path in paths:
        if not (run_paths := sorted(_walk_runs(path), key=lambda run: [(len(part), part) for part in run.parts])):
            problem = "holds no run" if path.exists() else "does not exist"
            raise ZooError(f"{path} {problem}. `zoo list runs` shows the runs in this directory.")
        directories |= {run_path.resolve(): run_path for run_path in run_paths}
    runs, errors = [], []
    for directory in directories.values():
        try:
            runs.append(RunLogs.read(directory))
        except ZooError as error:
            errors.append(error)
        except UnicodeError:
            errors.append(ZooError(f"{RunDirectory(directory).metrics} is not UTF-8 text."))
    if not runs:
        raise errors[0] if errors else ZooError("Name at least one run.")
    for run_error in errors:
        logger.warning("Leaving out a run: %s", run_error)
    return runs


def _walk_runs(path: Path) -> Iterator[Path]:
    for directory, children, files in os.walk(path):
        children[:] = [name for name in children if RUN_RECORD not in files and not name.startswith(".")]
        if RUN_RECORD in files:
            yield Path(directory)


def _find_experiment(run: RunLogs) -> Path | None:
    return run.path.parent if (run.path.parent / SEEDS_RECORD).exists() else None


def _get_identity(run: RunLogs, includes_secrets: bool = True) -> Hashable:
    """Return a key that is equal for runs whose environments are known to agree beyond their settings."""
    env = run.record.environment
    if env.fingerprint is None:
        is_opaque = env.withheld_kwargs or re.search(r"<|__main__:", " ".join([env.name, *env.wrappers]))
        return (_find_experiment(run) or run.path) if is_opaque else ()
    if env.fingerprint.was_changed:
        return run.path
    digests = env.fingerprint.advisory | (env.fingerprint.secret if includes_secrets else {})
    return tuple(sorted(digests.items()))


def _assign_labels(groups: Sequence[Group]) -> None:
    """Label each group with its algorithm and the shortest detail that distinguishes that algorithm's groups."""
    for algorithm, count in Counter(group.algorithm for group in groups).items():
        siblings = [group for group in groups if group.algorithm == algorithm]
        names = find_differing_settings(siblings)
        by_settings = [" ".join(f"{name}={each.settings.get(name, 'none')}" for name in names) for each in siblings]
        directories = [_find_experiment(group.runs[0]) or group.runs[0].path for group in siblings]
        by_directory = [format_setting_value(directory.absolute().name) for directory in directories]
        by_path = [format_setting_value(str(directory)) for directory in directories]
        by_first_run = [format_setting_value(str(each.runs[0].path)) for each in siblings]
        candidates = [by_settings] * (len(names) <= MAX_LABEL_SETTINGS)
        candidates += [by_directory] * (not any(map(str.isdecimal, by_directory))) + [by_path, by_first_run]
        details = next(labels for labels in candidates if len(set(labels)) == count)
        for group, detail in zip(siblings, details, strict=True):
            group.label = f"{algorithm} ({detail})" if count > 1 else algorithm


def _has_value(row: Row, column: str) -> bool:
    return math.isfinite(row.get(column, math.nan))


def _format_value(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return format_setting_value(f"[{','.join(value)}]")
    return "none" if value == "null" else format_setting_value(value)
