import os
import resource
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

import zoo
from kills import run_kill_series
from support import StopAt, have_same_weights, train_tiny, wait_until
from toy_envs import Faulty, Noise
from zoo.storage.run_directory import RunDirectory

FAULTY = "train ppo Faulty-v0 --import toy_envs --steps 200 --set rollout_steps=16 --set eval_every=0 --out run"


def list_surviving_processes(process):
    """Return the live processes in the group of `process`, after waiting up to 30 s for them to exit."""
    deadline = time.monotonic() + 30
    while True:
        processes = []
        for other in psutil.process_iter(["status"]):
            try:
                if other.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(other.pid) == process.pid:
                    processes.append(other)
            except ProcessLookupError:
                continue
        if not processes or time.monotonic() > deadline:
            return processes
        time.sleep(0.05)


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_non_finite_env_value_stops_run_and_keeps_checkpoint(fault):
    with pytest.raises(zoo.ZooError, match=f"environment returned a non-finite {fault} at step 50"):
        train_tiny("td3", partial(Faulty, fault), checkpoint_every=20, out="run")
    assert zoo.load("run").config.steps_trained == 40


def test_divergence_names_loss_and_keeps_best_agent():
    class HugeRewardEnv(Noise):
        steps = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.steps += 1
            return observation, 1e30 if self.steps > 100 else reward, *rest

    with pytest.raises(zoo.ZooError, match=r"diverged at step 1\d\d: the update's critic_loss is inf"):
        train_tiny(
            "td3", HugeRewardEnv, reward_scale=1, eval_every=100, eval_episodes=1, checkpoint_every=100, out="run"
        )
    assert zoo.load("run/best").config.steps_trained == zoo.load("run").config.steps_trained == 100


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["toy_envs.py", "RuntimeError: the simulator broke"]),
        ("--set n_envs=2 --set env_workers=2", ["toy_envs.py", "RuntimeError: the simulator broke"]),
        ("--set n_envs=2 --set env_workers=2 --env-kwarg fault=exit", ["worker 0 died with the exit code 3"]),
    ],
)
@pytest.mark.slow
def test_env_failure_is_reported_and_leaves_no_process(spawn, options, expected):
    process = spawn(f"{FAULTY} {options}")
    stderr = process.communicate()[1]
    assert process.returncode == 1 and all(text in stderr for text in expected), stderr
    assert not list_surviving_processes(process) and RunDirectory(Path("run")).list_checkpoint_steps() == [0]


@contextmanager
def limit_file_size(size):
    """Simulate a full disk with RLIMIT_FSIZE."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[0][1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous[0])
        signal.signal(signal.SIGXFSZ, previous[1])


@pytest.mark.parametrize("size", [100, 3000, 20_000])
def test_full_disk_error_preserves_checkpoint(cli, size, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep truncated .pyc files.
    uninterrupted = train_tiny("td3", "Pendulum-v1", log_every=10)
    run = train_tiny("td3", "Pendulum-v1", log_every=10, callbacks=[StopAt(100)])
    with limit_file_size(size):
        result = cli(f"resume {run.path}", status=1)
    assert "File too large" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert zoo.load(run.path).config.steps_trained == 100 and not list(run.path.rglob(".partial*"))
    assert have_same_weights(uninterrupted, zoo.resume(run.path, progress=False))


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a directory that even root can't write to")
def test_read_only_directory_fails_before_training(cli):
    assert "/proc/run" in cli("train td3 Pendulum-v1 --out /proc/run", status=1).stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_leaves_exactly_resumable_run(spawn, cli, signal_number):
    line = "train ppo CartPole-v1 --steps 12k --set n_envs=2 --set env_workers=2 --set eval_every=0 --set epochs=1"
    process = spawn(f"{line} --set checkpoint_every=1500 --out run")
    wait_until(lambda: any(RunDirectory(Path("run")).list_checkpoint_steps()), process)
    if signal_number == signal.SIGKILL:
        process.kill()
    else:
        os.killpg(process.pid, signal_number)  # As a terminal or a scheduler does.
    stderr = process.communicate()[1]
    assert not list_surviving_processes(process)
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number and stderr.endswith("To go on: zoo resume run\n"), stderr
    saved_step = zoo.load("run").config.steps_trained
    assert 1500 <= saved_step < 12_000
    assert RunDirectory(Path("run")).read_record().status == (
        "failed" if signal_number == signal.SIGKILL else "interrupted"
    )
    assert f"Resuming at step {saved_step:,}" in cli("resume run").stderr
    cli(f"{line} --set env_workers=0 --out uninterrupted")
    assert have_same_weights("run", "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("td3", "Hopper-v5"), ("ppo", "LunarLander-v3")])
def test_resume_is_exact_after_random_kills(algorithm, env, tmp_path):
    statistics = run_kill_series(algorithm, env, kills=12, directory=tmp_path)
    assert statistics.kills >= 12 and statistics.during_save >= 1 and statistics.mismatches == 0
