"""Overlapping evaluation with training changes nothing that a run stores."""

import multiprocessing
import os
import signal

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import pendulum

import zoo
from support import start_loop, train_tiny
from zoo.agents.evaluation import Evaluator
from zoo.parallel.worker import Failure
from zoo.storage.checkpoints import load_checkpoint
from zoo.storage.metrics import read_metrics
from zoo.storage.run_directory import RunDirectory
from zoo.training import background_evaluation
from zoo.training.background_evaluation import BackgroundEvaluator, can_overlap
from zoo.training.loop import Loop
from zoo.utils.errors import DivergedError

SETTINGS = {"steps": 400, "eval_every": 50, "log_every": 20, "eval_episodes": 2, "final_episodes": 2}
SETTINGS |= {"checkpoint_every": 170, "keep_checkpoints": 9, "max_episode_steps": 30}


@pytest.fixture(autouse=True)
def use_two_cores(monkeypatch):
    monkeypatch.setattr(background_evaluation, "count_usable_cores", lambda: 2)


class FakeWorker(background_evaluation.Worker):
    """Scores in this process, and reports that it is busy until the parent waits for it."""

    def __init__(self, target, name):
        self.process, self.connection, self._responses = self, self, []
        self._scorer, policy, _ = target.args
        self._evaluator = self._scorer.make_evaluator()
        self.send(policy)
        self._is_ready = True

    def send(self, policy):
        self._responses.append(self._scorer.score_policy(self._evaluator, policy))
        self._is_ready = False

    def poll(self):
        return self._is_ready

    def recv(self):
        return self._responses.pop()

    def kill(self):
        pass

    def close(self):
        self._evaluator.close()


@pytest.fixture
def overlap(monkeypatch):
    """Returns a function that makes later runs overlap. It returns the list of the steps that they submit."""

    def enable(worker_class=FakeWorker, on_submit=lambda evaluator: None):
        steps, submit = [], BackgroundEvaluator.submit

        def submit_when_ready(self):
            if self._worker and self._expected_score and worker_class is not FakeWorker:
                assert self._worker.connection.poll(120)
            if is_submitted := submit(self):
                steps.append(self._runner.step)
                on_submit(self)
            return is_submitted

        monkeypatch.setattr(background_evaluation, "MIN_REMAINING_SECONDS", 1e-9)
        monkeypatch.setattr(background_evaluation, "Worker", worker_class)
        monkeypatch.setattr(BackgroundEvaluator, "submit", submit_when_ready)
        return steps

    monkeypatch.setattr(background_evaluation, "MIN_REMAINING_SECONDS", float("inf"))
    return enable


def read_rows(path):
    return [[item for item in row.items() if item[0] != "seconds"] for row in read_metrics(path / "metrics.csv")]


def read_agents(path):
    files = [file for pattern in ("config.json", "model.*", "critic.*") for file in path.rglob(pattern)]
    return {file.relative_to(path): file.read_bytes() for file in files}


def read_trainer_state(path, step):
    state = load_checkpoint(RunDirectory(path), step)[1]
    return {name: value for name, value in state.items() if name.startswith(("log.", "evaluator.", "has_pending"))}


def assert_same_run(actual, expected):
    assert read_rows(actual.path) == read_rows(expected.path)
    assert (actual.path / "episodes.csv").read_text() == (expected.path / "episodes.csv").read_text()
    for name in ("agent", "best"):
        assert read_agents(actual.path / name) == read_agents(expected.path / name)
    assert actual.score == expected.score


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("sac", "Pendulum-v1", {}), ("ppo", "CartPole-v1", {"precision": "bf16", "frame_stack": 2})],
)
def test_overlap_stores_same_run(overlap, algorithm, env, settings):
    settings = SETTINGS | settings | ({"updates_per_step": 0.1} if algorithm == "sac" else {})
    expected = train_tiny(algorithm, env, **settings)
    steps = overlap()
    actual = train_tiny(algorithm, env, **settings)
    assert steps == [100, 150, 200, 250, 300, 350]
    assert_same_run(actual, expected)
    assert read_agents(actual.path) == read_agents(expected.path)
    for step in (170, 340):
        assert read_trainer_state(actual.path, step) == read_trainer_state(expected.path, step)


def test_signal_during_pending_evaluation_resumes_exactly(overlap):
    expected = train_tiny("a2c", "CartPole-v1", **SETTINGS)
    steps = overlap(on_submit=lambda _: len(steps) == 2 and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(zoo.Interrupted) as interrupt:
        train_tiny("a2c", "CartPole-v1", **SETTINGS)
    assert interrupt.value.run.step == 150
    assert_same_run(zoo.resume(interrupt.value.run.path, progress=False), expected)


def test_training_error_keeps_pending_rows(overlap, monkeypatch, tmp_path):
    advance = Loop.advance

    def advance_until_diverged(self):
        if self.step == 130:
            raise DivergedError("the loss is not finite")
        return advance(self)

    monkeypatch.setattr(Loop, "advance", advance_until_diverged)
    steps = overlap()
    with pytest.raises(DivergedError, match="at step 130"):
        train_tiny("a2c", "CartPole-v1", out="run", **SETTINGS)
    rows = read_metrics(tmp_path / "run" / "metrics.csv")
    assert steps == [100]
    assert [(row["step"], "eval/return" in row) for row in rows[-2:]] == [(100, True), (120, False)]


@pytest.mark.parametrize("event", ["on_episode", "on_evaluation", "on_metrics"])
def test_listener_prevents_overlap(overlap, event):
    steps, callback = overlap(), type("Listener", (zoo.Callback,), {event: lambda *_: None})()
    train_tiny("a2c", "CartPole-v1", callbacks=[callback], **SETTINGS | {"steps": 160})
    assert not steps


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"goal": 100}, False),
        ({"threads": 2}, False),
        ({"checkpoint_every": 25}, False),
        ({"eval_episodes": 1000}, False),
        ({"wrappers": [gym.wrappers.OrderEnforcing]}, False),
    ],
)
def test_can_overlap(settings, expected):
    with start_loop("a2c", "CartPole-v1", **SETTINGS | settings) as loop:
        assert can_overlap(loop) is expected


@pytest.mark.slow
def test_worker_process_stores_same_run_and_its_death_is_harmless(overlap):
    def kill_worker(evaluator):
        if len(steps) == 4:
            evaluator._worker.process.kill()

    expected = train_tiny("td3", "Pendulum-v1", **SETTINGS)
    steps = overlap(background_evaluation.Worker, kill_worker)
    assert_same_run(train_tiny("td3", "Pendulum-v1", **SETTINGS), expected)
    assert steps[:4] == [100, 150, 200, 250]
    assert 350 not in steps
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_worker_is_rejected_if_simulator_is_patched(overlap, monkeypatch):
    monkeypatch.setattr(pendulum, "DEFAULT_X", 0.1)
    steps = overlap(background_evaluation.Worker)
    train_tiny("ppo", "Pendulum-v1", **SETTINGS)
    assert not steps
    assert not multiprocessing.active_children()


def test_worker_error_is_raised_as_in_process(overlap, monkeypatch):
    def fail(*_, **__):
        raise ArithmeticError("from the simulator")

    def fail_evaluation(evaluator):
        evaluator._worker._responses[:] = [Failure.from_error(ArithmeticError(), "The worker")]
        monkeypatch.setattr(Evaluator, "score", fail)

    overlap(on_submit=fail_evaluation)
    with pytest.raises(ArithmeticError, match="from the simulator"):
        train_tiny("a2c", "CartPole-v1", **SETTINGS)
