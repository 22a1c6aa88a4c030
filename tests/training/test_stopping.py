import logging
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import zoo
from support import make_tiny_settings, train_tiny, wait_until
from toy_envs import Constant, Counter
from zoo.experiments.config import ExperimentConfig
from zoo.experiments.executors.jobs import Ended, run_job
from zoo.storage.checkpoints import load_checkpoint
from zoo.storage.metrics import read_metrics
from zoo.storage.run_directory import RunDirectory
from zoo.training import trainer
from zoo.utils.signals import defer_stop_signals

LONG_RUN = "train ppo CartPole-v1 --steps 10m --engine eager --set eval_every=0 --out run"


@pytest.fixture
def set_sighup_handler():
    previous_handler = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.parametrize(("handler", "expected"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, None)])
def test_deferred_stop_takes_sighup_except_under_nohup(handler, expected, set_sighup_handler):
    set_sighup_handler(handler)
    with defer_stop_signals() as request:
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)
    assert request.signal_number == expected and signal.getsignal(signal.SIGHUP) == handler


@pytest.mark.slow
@pytest.mark.parametrize(("options", "directory"), [("", "run"), ("--seeds 1", "run/seed-1")])
def test_closing_the_terminal_saves_the_run(options, directory, set_sighup_handler):
    set_sighup_handler(signal.SIG_DFL)
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "zoo", *f"{LONG_RUN} {options}".split()]
    environment, run = os.environ | {"TERM": "xterm"}, RunDirectory(Path(directory))
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment, process_group=0) as process:
        try:
            os.close(terminal)
            output = b""
            while b"steps/s" not in output:
                output += os.read(controller, 2**16)
            os.close(controller)
            # Progress is drawn on the closed terminal before the shell passes SIGHUP on.
            size = run.episodes.stat().st_size
            wait_until(lambda: run.episodes.stat().st_size > size, process)
            os.killpg(process.pid, signal.SIGHUP)
            assert process.wait(300) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert run.read_record().status == "interrupted" and run.list_checkpoint_steps()[-1] == run.read_record().step > 0


class SignalingEnv(Constant):
    """Sends SIGTERM at the step numbered `signal_step`, counted over its evaluation instances."""

    metadata = Constant.metadata | {"zoo_replay": True}
    training_env, signal_step, evaluation_step_count = None, None, 0

    def __init__(self):
        super().__init__()
        SignalingEnv.training_env = SignalingEnv.training_env or self

    def step(self, action):
        if self is not SignalingEnv.training_env:
            SignalingEnv.evaluation_step_count += 1
            if SignalingEnv.evaluation_step_count == SignalingEnv.signal_step:
                signal.raise_signal(signal.SIGTERM)
        observation, _, *rest = super().step(action)
        return observation, 1 + float(action[0]) / 100, *rest

    @classmethod
    def arm(cls, signal_step):
        cls.training_env, cls.signal_step, cls.evaluation_step_count = None, signal_step, 0
        return cls


def read_outcome(run):
    rows = [{**row, "seconds": 0} for row in read_metrics(run.path / "metrics.csv")]
    files = [(run.path / name / "model.safetensors").read_bytes() for name in ("agent", "best")]
    return rows, files, run.score, run.reached_goal, RunDirectory(run.path).read_record().status


# Each evaluation, confirmation and final score takes 10 steps.
@pytest.mark.parametrize(
    ("signal_step", "goal", "expected_step"),
    [(3, None, 20), (13, None, 40), (23, None, 40), (13, 1, 20)],
    ids=["periodic evaluation", "last evaluation", "final score", "goal confirmation"],
)
def test_sigterm_aborts_an_evaluation_and_the_resumed_run_equals_an_unbroken_one(signal_step, goal, expected_step):
    settings = {"steps": 40, "warmup_steps": 15, "eval_every": 20, "eval_episodes": 2, "final_episodes": 2}
    settings |= {"log_every": 10, "goal": goal}
    unbroken = train_tiny("td3", SignalingEnv.arm(None), **settings)
    with pytest.raises(zoo.Interrupted):
        train_tiny("td3", SignalingEnv.arm(signal_step), **settings, out="run")
    assert SignalingEnv.evaluation_step_count == signal_step
    assert (
        RunDirectory(Path("run")).list_checkpoint_steps()[-1] == zoo.load("run").config.steps_trained == expected_step
    )
    assert read_outcome(zoo.resume("run", env=SignalingEnv.arm(None), progress=False)) == read_outcome(unbroken)


def test_job_receives_a_stop_request_during_an_evaluation(monkeypatch):
    for name in ("handlers", "propagate", "level"):  # `run_job` takes over the logger.
        monkeypatch.setattr(logging.getLogger("zoo"), name, getattr(logging.getLogger("zoo"), name))
    monkeypatch.setattr(trainer, "PROGRESS_INTERVAL_SECONDS", -1)
    settings = make_tiny_settings("td3", steps=40, eval_every=20, eval_episodes=100)
    job = ExperimentConfig.create("td3", SignalingEnv.arm(None), None, settings).create_job("job", Path("run"), 0)
    assert run_job(job, post=lambda event: SignalingEnv.evaluation_step_count >= 3) == Ended()
    assert SignalingEnv.evaluation_step_count == 3 and RunDirectory(Path("run")).list_checkpoint_steps() == [0, 20]


def test_resumed_evaluator_knows_the_longest_training_episode():
    lengths = iter([30])

    class ShrinkingEpisodes(Counter):
        def reset(self, **options):
            self.length = next(lengths, 1)
            return super().reset(**options)

    run = train_tiny("td3", ShrinkingEpisodes, steps=140, warmup_steps=999)
    zoo.resume(run.path, env=ShrinkingEpisodes, steps=150, progress=False)
    assert load_checkpoint(RunDirectory(run.path), 150)[1]["evaluator.longest_episode"] == 30
