"""The trainer: it advances a runner, and between its steps logs, evaluates and saves checkpoints."""

import logging
import math
import time
from contextlib import ExitStack, suppress

from zoo.agents.evaluation import EvaluationAbortedError, summarize_episodes
from zoo.config.parsing import format_yaml
from zoo.envs.episodes import Episode
from zoo.storage.agent_config import Score
from zoo.storage.checkpoints import save_checkpoint
from zoo.storage.commands import get_rebuild_options
from zoo.storage.metrics import EVAL_RETURN, EVAL_TRUNCATED, STEP, Row
from zoo.storage.run_directory import RunDirectory, RunRecord
from zoo.storage.weights import load_module
from zoo.training.background_evaluation import BackgroundEvaluator
from zoo.training.callbacks import Callbacks
from zoo.training.curve import draw_curve
from zoo.training.evaluator import FinalAgent, RunEvaluator
from zoo.training.logs import RunLog, add_prefix
from zoo.training.run import Interrupted, Run
from zoo.training.runner import Runner
from zoo.utils.errors import DivergedError
from zoo.utils.files import write_text
from zoo.utils.formatting import format_number
from zoo.utils.signals import StopRequest
from zoo.utils.state import State, nested, section
from zoo.utils.torch_state import get_rng_state, set_rng_state

PROGRESS_INTERVAL_SECONDS = 0.1
MIN_CHECKPOINT_INTERVAL_SECONDS = 10.0
# Waiting this many times as long as the last checkpoint took keeps their cost under 2%, even as replay grows.
CHECKPOINT_INTERVAL_FACTOR = 100

logger = logging.getLogger("zoo")


class Trainer:
    def __init__(
        self, runner: Runner, directory: RunDirectory, record: RunRecord, callbacks: Callbacks, resources: ExitStack
    ) -> None:
        self.runner, self.directory, self.record, self.callbacks = runner, directory, record, callbacks
        self.settings, self._resources = runner.plan.settings, resources
        self.evaluator = RunEvaluator(runner, directory, record, self._should_abort_evaluation)
        resources.callback(self.evaluator.close)
        # These callbacks could tell that a score or a row is late.
        is_observed = callbacks.has_listeners("on_episode", "on_evaluation", "on_metrics")
        self._background = BackgroundEvaluator(self.evaluator, is_allowed=not is_observed)
        resources.callback(self._background.close)
        self._queued_rows: list[Row] = []  # The first awaits the background evaluation, and the others follow it.
        self._stop, self._heartbeat_time = StopRequest(), 0.0
        self._has_pending_evaluation = False  # This step's evaluation is still due, as after a signal aborted it.
        options = get_rebuild_options(record.environment, runner.plan.env_config.kwargs)
        self.run = Run(
            directory.path, record.algorithm.name, record.environment.name, self.settings, env_options=options
        )
        self.run.ray_address = runner.plan.ray_address

    def train(self, state: State | None, stop: StopRequest) -> Run:
        self._stop = stop
        try:
            return self._train(state, stop)
        except BaseException:
            if self.record.status == "training" and self.directory.exists:
                with suppress(OSError):  # On a full disk, readers infer the failure from the released lock.
                    self.directory.write_record(self.record.model_copy(update={"status": "failed"}))
            raise

    def _train(self, state: State | None, stop: StopRequest) -> Run:
        self._start(state)
        self.callbacks.call("on_start", self.run)
        try:
            if state is None:
                # The starting agent's score is the baseline that fine-tuning must not fall below.
                self._has_pending_evaluation = self.record.started_from_agent and bool(self.settings.eval_every)
                self._save_checkpoint()
            try:
                self._run_loop(stop)
            except Exception:
                self._write_queued_rows()
                raise
            self._finish(stop)
        except DivergedError as error:
            summary = f"Training diverged at step {self.runner.step:,}: {error}."
            advice = f"The last good checkpoint is in {self.directory.checkpoints}. A lower learning_rate may help."
            diverged = DivergedError(f"{summary} {advice}")
            diverged.summary = summary
            raise diverged from None
        finally:
            self.callbacks.call("on_end", self.run)
        if stop.signal_number:
            raise Interrupted(self.run, stop.signal_number)
        return self.run

    def _start(self, state: State | None) -> None:
        if state:
            load_module(self.runner.policy, section("policy", state))
        self.runner.start(state and section("runner", state))
        if state:
            self.evaluator.restore_best()
            self.evaluator.load_state_dict(section("evaluator", state))
            self._has_pending_evaluation = state.get("has_pending_evaluation", False)
            set_rng_state(section("streams", state), self.runner.plan.device)
            self.run.reached_goal = state["reached_goal"] and state["goal"] == self.settings.goal
            # Unmaps the checkpoint's file, which pruning will delete.
            state.update({name: None for name in state if name.startswith("runner.")})
        self.run.step, self.run.seconds = self.runner.step, state["seconds"] if state else 0.0
        self._write_settings()
        self._write_record(status="training", score=None)
        self.log = RunLog(self.directory, state and section("log", state), self._resources, self.settings.n_envs)
        # Format 1 has no evaluator state.
        self.evaluator.observe_episode_length(max((episode.length for episode in self.log.recent), default=0))
        self._start_time = time.monotonic() - self.run.seconds
        self._checkpoint_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
        self._last_task_step = self.runner.step
        self._update_run()

    def _run_loop(self, stop: StopRequest) -> None:
        runner, run = self.runner, self.run
        if self._has_pending_evaluation:
            self._add_row(evaluates=bool(self.settings.eval_every))
        due_step, due_time = self._get_next_task_step(), 0.0
        while not (runner.is_finished or run.reached_goal or run.is_stopping or stop.signal_number):
            try:
                episodes = runner.advance()
            except BaseException:
                if stop.signal_number and runner.can_save_after_error:
                    return
                raise
            if episodes:
                self._record_episodes(episodes)
            if runner.step >= due_step:
                self._run_periodic_tasks()
                due_step = self._get_next_task_step()
            if (now := time.monotonic()) > due_time:
                due_time = now + PROGRESS_INTERVAL_SECONDS
                self._write_queued_rows(can_wait=False)
                self._update_run()
                self.callbacks.call("on_progress", run)
                if self.settings.checkpoint_every is None and now > self._checkpoint_time and not runner.is_finished:
                    self._save_checkpoint()

    def _record_episodes(self, episodes: list[Episode]) -> None:
        self.log.add_episodes(self.runner.step, episodes)
        self.evaluator.observe_episode_length(max([episode.length for episode in episodes]))
        self.run.step = self.runner.step
        if self.callbacks.has_listeners("on_episode"):
            for episode in episodes:
                self.callbacks.call("on_episode", self.run, episode)
        if self.settings.goal is not None and not self.settings.eval_every:
            self.run.reached_goal = self.log.has_reached(self.settings.goal)

    def _get_next_task_step(self) -> float:
        periods = self.settings.log_every, self.settings.eval_every, self.settings.checkpoint_every
        return min(((self.runner.step // period + 1) * period for period in periods if period), default=math.inf)

    def _run_periodic_tasks(self) -> None:
        """Tasks are due at multiples of their periods, so that a resumed run has the same schedule."""
        step, previous = self.runner.step, self._last_task_step
        self._last_task_step = step

        def is_due(period: int | None) -> bool:
            return bool(period and step // period > previous // period)

        if self.runner.is_finished:
            return  # `_finish` does all three.
        if is_due(self.settings.eval_every) or is_due(self.settings.log_every):
            self._add_row(evaluates=is_due(self.settings.eval_every))
        if is_due(self.settings.checkpoint_every):
            self._save_checkpoint()

    def _add_row(self, evaluates: bool) -> None:
        self._update_run()
        metrics = add_prefix("train", self.runner.metrics())
        self._has_pending_evaluation = False
        if evaluates and not self._evaluate_in_background():
            if (score := self._evaluate()) is None:
                self._has_pending_evaluation = True
                return
            metrics |= _get_evaluation_columns(score)
            self.callbacks.call("on_evaluation", self.run, score)
        self._queued_rows.append(self.log.make_row(self.run.step, self.run.seconds, metrics))
        self._write_queued_rows(can_wait=False)

    def _write_queued_rows(self, can_wait: bool = True) -> None:
        if not can_wait and self._background.is_running:
            return
        rows, self._queued_rows = self._queued_rows, []
        if self._background.is_pending:
            self.run.score = self._background.collect_score()
            rows[0] |= _get_evaluation_columns(self.run.score)
        for row in rows:
            self.log.add_row(row)
            self.callbacks.call("on_metrics", self.run, dict(row))

    def _evaluate_in_background(self) -> bool:
        """Return False if this process has to evaluate. The previous evaluation is complete in either case."""
        self._write_queued_rows()
        return not (self.runner.is_finished or self._stop.signal_number) and self._background.submit()

    def _evaluate(self) -> Score | None:
        """Evaluate the policy and confirm a reached goal. Return None if a signal aborted either."""
        evaluator_state, start_time = self.evaluator.state_dict(), time.monotonic()
        try:
            score = self.evaluator.evaluate()
            if (goal := self.settings.goal) is not None and self.runner.step and score.mean_return >= goal:
                self.run.reached_goal = self.evaluator.confirm_goal(goal)
        except EvaluationAbortedError:
            self.evaluator.load_state_dict(evaluator_state)
            return None
        self._background.start_if_worthwhile(score, time.monotonic() - start_time)
        self.run.score = score
        return score

    def _should_abort_evaluation(self) -> bool:
        if (now := time.monotonic()) > self._heartbeat_time:
            self._heartbeat_time = now + PROGRESS_INTERVAL_SECONDS
            self.callbacks.call("_on_heartbeat", self.run)
        return self._stop.signal_number is not None

    def _save_checkpoint(self) -> None:
        if self.runner.step in self.directory.list_checkpoint_steps():
            return
        self._write_queued_rows()
        start_time = time.monotonic()
        self._update_run()
        state = {
            "seconds": self.run.seconds,
            "reached_goal": self.run.reached_goal,
            "goal": self.settings.goal,
            "has_pending_evaluation": self._has_pending_evaluation,
            **nested("evaluator", self.evaluator.state_dict()),
        }
        state |= nested("runner", self.runner.save()) | nested("log", self.log.state_dict())
        state |= nested("streams", get_rng_state(self.runner.plan.device))
        save_checkpoint(
            self.directory,
            self.evaluator.make_agent_config(),
            self.runner.policy,
            state,
            self.settings.keep_checkpoints,
        )
        self._write_record()
        cost = time.monotonic() - start_time
        self._checkpoint_time = start_time + max(MIN_CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_INTERVAL_FACTOR * cost)

    def _finish(self, stop: StopRequest) -> None:
        run, evaluates = self.run, bool(self.settings.eval_every)
        self._write_queued_rows()
        is_complete = self.runner.is_finished or run.reached_goal
        if is_complete and not (self.log.rows and self.log.rows[-1][STEP] == self.runner.step):
            self._add_row(evaluates)
        self._save_checkpoint()
        agent, score = self.evaluator.get_current_agent(), None
        if evaluates and not stop.signal_number:
            with suppress(EvaluationAbortedError):
                agent, score = self._score_final_agent(agent, is_complete)
        scored = self.log.get_scored_episodes()
        run.score = score or (summarize_episodes(list(scored), source="training") if scored else None)
        self._update_run()
        self.callbacks.call("on_progress", run)
        draw_curve(self.directory.curve, f"{run.algorithm} on {run.env}", self.log.rows)
        self.evaluator.save_final(agent, run.score)
        self._write_settings()
        status = "interrupted" if stop.signal_number else "finished" if is_complete else "stopped"
        self._write_record(status=status, score=run.score)
        if is_complete and self.runner.metrics().get("updates") == 0:
            logger.warning(
                "The run ended before its first update. Raise steps, or lower warmup_steps or rollout_steps."
            )

    def _score_final_agent(self, current: FinalAgent, is_complete: bool) -> tuple[FinalAgent, Score]:
        """Fine-tuning that ends below its evaluation at step 0 returns the best agent in place of the last."""
        returns = {row[STEP]: row[EVAL_RETURN] for row in self.log.rows if EVAL_RETURN in row}
        initial, last = returns.get(0, -math.inf), returns.get(self.runner.step, math.inf)
        if not (is_complete and last < initial):
            return current, self.evaluator.compute_final_score(current)
        best = self.evaluator.load_best_agent()
        score = self.evaluator.compute_final_score(best)
        logger.warning(
            f"Fine-tuning ended below its starting return ({format_number(last)} against {format_number(initial)}), "
            f"so the final agent is the best one, from step {best.step:,}."
        )
        return best, score

    def _update_run(self) -> None:
        self.run.step, self.run.seconds = self.runner.step, time.monotonic() - self._start_time
        self.run.recent_return = self.log.recent_return

    def _write_settings(self) -> None:
        write_text(self.directory.config, format_yaml(self.evaluator.make_agent_config().settings))

    def _write_record(self, **changes: object) -> None:
        progress = {"step": self.run.step, "seconds": self.run.seconds, "reached_goal": self.run.reached_goal}
        self.record = self.record.model_copy(update={**progress, **changes})
        self.directory.write_record(self.record)


def _get_evaluation_columns(score: Score) -> Row:
    columns = {EVAL_RETURN: score.mean_return, "eval/return_std": score.std_return, "eval/length": score.mean_length}
    if score.cut_episodes:
        columns[EVAL_TRUNCATED] = score.cut_episodes
    return columns | add_prefix("eval/info", score.info)
