"""The search: Optuna proposes settings, an executor runs them, and poor trials are pruned.

Only this process accesses the study, so workers need neither Optuna nor the directory.
"""

import csv
import logging
import math
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import DatabaseError

from zoo.config.parsing import SettingsSource, format_assignments, format_setting_value
from zoo.experiments.config import ExperimentConfig
from zoo.experiments.executors.base import JobExecutor
from zoo.experiments.executors.jobs import Ended, Event, Job, Progressed, Started
from zoo.experiments.progress import ProgressReporter
from zoo.experiments.tuning.objective import Objective
from zoo.experiments.tuning.space import SearchSpace
from zoo.training.progress import mark_truncated
from zoo.training.run import Run
from zoo.utils.errors import ZooError
from zoo.utils.files import write_atomically

STUDY_FILE, TRIALS_FILE, SCRATCH_DIRECTORY = "study.db", "trials.csv", ".trials"
RUNG_KEY_PREFIX = "completed_rung_"  # Where the pruner stores the values that later trials must beat.
RANDOM_TRIALS = 8
MAX_FAILURES = 5
PROCESS_START_SECONDS = 4

logger = logging.getLogger("zoo")


@contextmanager
def open_study(directory: Path, objective: Objective) -> Iterator[optuna.Study]:
    """Open or create the study in `directory`. Commits are atomic, so a kill loses only the running trials."""
    with ExitStack() as cleanup:
        cleanup.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(logging.ERROR)
        try:
            url = URL.create("sqlite", database=str((directory / STUDY_FILE).absolute()))
            storage = optuna.storages.RDBStorage(url.render_as_string())
        except DatabaseError as error:
            raise ZooError(f"{directory / STUDY_FILE} can't be read: {error.orig}.") from None
        cleanup.callback(storage.engine.dispose)
        cleanup.callback(storage.remove_session)
        # A trial must be in the better half after half a run, and again after one run, two, four and so on.
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
        study = optuna.create_study(
            storage=storage, pruner=pruner, study_name="zoo", direction=objective.direction, load_if_exists=True
        )
        # A resumed search must not draw its first random points again.
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=len(study.trials))
        yield study


def make_trial_config(config: ExperimentConfig, values: dict[str, Any]) -> ExperimentConfig:
    """Apply `values`, with one thread per run by default, which fits the most runs on the cores."""
    return config.with_sources(SettingsSource("tuning", {"threads": config.user_settings.get("threads", 1), **values}))


@dataclass
class _Trial:
    handle: optuna.Trial
    config: ExperimentConfig
    runs: list[Run] = field(default_factory=list)
    half_run_count: int = 0
    """The number of half-runs that have been reported to the pruner."""
    is_retimed: bool = False


class Searcher:
    """Runs the trials. A trial runs its seeds sequentially, so that a poor one costs less than a single run."""

    def __init__(
        self, study: optuna.Study, space: SearchSpace, directory: Path, seeds: Sequence[int], reporter: ProgressReporter
    ) -> None:
        self.study, self.space, self.directory, self.seeds, self.reporter = study, space, directory, seeds, reporter
        self.objective = Objective(space.config.get_settings().goal)
        self._start_time: float = time.monotonic() - study.user_attrs.get("seconds", 0)
        self._active: dict[Job, _Trial] = {}
        self._pending_trials: deque[_Trial] = deque()
        self._failures: list[str] = []
        self._trial_count = len(self.get_ended_trials())
        self._best_trial = study.best_trial if study.get_trials(states=[TrialState.COMPLETE]) else None
        self.has_started = self._trial_count > 0

    def run(
        self, executor: JobExecutor, trials: int | None, seconds: float | None, fresh_run_count: int = 0
    ) -> int | None:
        """Search until the budget is spent. Return the number of the signal that interrupted the search, if any."""
        self._executor, self._max_trials, self._max_seconds = executor, trials or math.inf, seconds or math.inf
        self._fresh_run_count = fresh_run_count
        self._recover_trials()
        try:
            return executor.run(self._create_next_job, self._handle_event, self.reporter)
        finally:
            self.study.set_user_attr("seconds", self.seconds)
            shutil.rmtree(self.directory / SCRATCH_DIRECTORY, ignore_errors=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    def get_best_trial(self) -> FrozenTrial:
        if self._best_trial is None:
            raise ZooError(f"No trial has run to its end. {self.directory / TRIALS_FILE} says why.")
        return self._best_trial

    def get_ended_trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])

    def _recover_trials(self) -> None:
        """Enqueue the trials that were interrupted, so that they run again and count only once."""
        shutil.rmtree(self.directory / SCRATCH_DIRECTORY, ignore_errors=True)
        if not self.study.trials:
            self.study.enqueue_trial(self.space.get_untuned_params())
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.enqueue_trial(trial.params)
            self.study.tell(trial.number, state=TrialState.FAIL)

    def _is_out_of_time(self) -> bool:
        """Reserve time for the fresh seeds, estimated from the best trial's runs, but at most half of the budget."""
        if self._best_trial is None:
            return False
        run_seconds = self._best_trial.user_attrs["run_seconds"] + PROCESS_START_SECONDS
        reserve = math.ceil(self._fresh_run_count / self._executor.capacity) * run_seconds
        return bool(self.seconds > max(self._max_seconds - reserve, self._max_seconds / 2))

    def _create_next_job(self) -> Job | None:
        while not self._pending_trials and self._trial_count < self._max_trials and not self._is_out_of_time():
            self._propose_trial()
        if not self._pending_trials or self._is_out_of_time():
            return None
        trial = self._pending_trials.popleft()
        number, seed = trial.handle.number, self.seeds[len(trial.runs)]
        directory = self.directory / SCRATCH_DIRECTORY / f"{number}-{seed}"
        job = trial.config.create_job(f"trial {number}, seed {seed}", directory, seed, is_disposable=True)
        # A trial is evaluated halfway and at its end, unless evaluations are checking for the goal.
        overrides = {"checkpoint_every": 0}
        if self.objective.goal is None and (settings := trial.config.get_settings()).eval_every != 0:
            overrides["eval_every"] = (settings.steps + 1) // 2
        job = replace(job, config=job.config.with_sources(SettingsSource("config", overrides)))
        self._active[job] = trial
        return job

    def _propose_trial(self) -> None:
        handle = self.study.ask(self.space.distributions)
        self._trial_count += 1
        try:
            values = self.space.get_settings_at(handle.params)
            self._pending_trials.append(_Trial(handle, make_trial_config(self.space.config, values)))
        except ZooError as error:  # Settings that are valid separately may be invalid together.
            self._record_failure(handle, str(error))

    def _handle_event(self, job: Job, event: Event) -> None:
        self.has_started |= isinstance(event, Started)
        if isinstance(event, Ended):
            shutil.rmtree(job.directory, ignore_errors=True)
        if (trial := self._active.get(job)) is None:
            return
        if isinstance(event, Ended):
            del self._active[job]
            self._handle_run_end(trial, event)
        elif isinstance(event, Progressed) and job not in self._executor.stopping:  # Else it may lack its evaluation.
            is_halfway = 2 * event.run.step >= event.run.settings.steps and trial.half_run_count == 2 * len(trial.runs)
            if self._is_out_of_time() or (is_halfway and self._report_and_prune(trial, [*trial.runs, event.run])):
                del self._active[job]
                self._executor.stop(job)

    def _handle_run_end(self, trial: _Trial, event: Ended) -> None:
        if event.failure:
            if event.is_user_error and not self.has_started:
                raise ZooError(event.failure)
            self._record_failure(trial.handle, event.failure, event.summary)
        elif event.run and event.waited_for_compiler and self.objective.goal is not None and not trial.is_retimed:
            trial.is_retimed = True  # Compilation happens once, so it shouldn't count against these settings.
            self._pending_trials.append(trial)
        elif event.run:
            trial.is_retimed = False
            self._add_run(trial, event.run)

    def _add_run(self, trial: _Trial, run: Run) -> None:
        trial.runs.append(run)
        if (value := self.objective.compute_value(trial.runs)) is None:
            self._record_failure(trial.handle, "No episode ended, so there is no return. Raise steps.")
        elif len(trial.runs) == len(self.seeds):
            trial.handle.set_user_attr("run_seconds", sum(run.seconds for run in trial.runs) / len(trial.runs))
            self.study.tell(trial.handle, value)
            self._best_trial = self.study.best_trial
            self._log_trial(trial.handle, self.objective.format_value(value) + mark_truncated(*trial.runs))
        else:
            while trial.half_run_count < 2 * len(trial.runs):  # A run that reaches the goal early never gets halfway.
                if self._report_and_prune(trial, trial.runs):
                    return
            self._pending_trials.append(trial)

    def _report_and_prune(self, trial: _Trial, runs: Sequence[Run]) -> bool:
        trial.half_run_count += 1
        if (value := self.objective.compute_value(runs)) is None:
            return False
        trial.handle.report(value, trial.half_run_count)
        if not trial.handle.should_prune():
            return False
        self.study.tell(trial.handle, state=TrialState.PRUNED)
        self._log_trial(trial.handle, f"pruned after {trial.half_run_count / 2:g} of {len(self.seeds)} runs")
        return True

    def _record_failure(self, handle: optuna.Trial, failure: str, summary: str | None = None) -> None:
        """Record a failed trial as pruned, since the sampler learns nothing from trials in the failed state."""
        reason = summary or failure.splitlines()[-1]
        handle.set_user_attr("failure", reason)
        self._rank_last(handle)
        self.study.tell(handle, state=TrialState.PRUNED)
        if not summary and reason != failure and failure not in self._failures:  # Log each traceback once.
            logger.error("%s", failure)
        self._log_trial(handle, f"failed ({reason.rstrip('.')})")
        self._failures.append(failure)
        if self._best_trial is None and len(self._failures) == MAX_FAILURES:
            raise ZooError(f"Gave up after {MAX_FAILURES} trials failed and none succeeded. The last: {reason}")

    def _rank_last(self, handle: optuna.Trial) -> None:
        """Keep the values that a failed trial had already reported from guiding the sampler or the pruner."""
        handle.set_constraint("failed", 1)  # TPE ranks an infeasible trial below all others.
        worst_value = -math.inf if self.objective.direction == "maximize" else math.inf
        trial_id = handle._trial_id
        for key in list(handle.storage.get_trial_system_attrs(trial_id)):
            if key.startswith(RUNG_KEY_PREFIX):
                handle.storage.set_trial_system_attr(trial_id, key, worst_value)

    def _log_trial(self, handle: optuna.Trial, result: str) -> None:
        is_best = self._best_trial is not None and self._best_trial.number == handle.number
        values = format_assignments(self.space.get_settings_at(handle.params))
        self.reporter.print_line(f"Trial {handle.number}: {result}{', the best so far' * is_best}  {values}")
        self.study.set_user_attr("seconds", self.seconds)
        self._write_trials()

    def _write_trials(self) -> None:
        path = self.directory / TRIALS_FILE
        with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["trial", "state", "value", *self.space.distributions, "failure"])
            for trial in self.get_ended_trials():
                failure = trial.user_attrs.get("failure", "")
                state, value = ("failed", None) if failure else (trial.state.name.lower(), trial.value)
                settings = self.space.get_settings_at(trial.params)
                writer.writerow(map(_format_cell, [trial.number, state, value, *settings.values(), failure]))


def _format_cell(value: Any) -> str:
    """A leading quote keeps a spreadsheet from reading text as a formula."""
    text = "" if value is None else format_setting_value(value)
    return f"'{text}" if isinstance(value, str) and text.startswith(("=", "+", "-", "@")) else text
