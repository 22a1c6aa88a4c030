"""sac-dist on real Ray, inside a network namespace."""

import json
import os
import signal
from pathlib import Path

import pytest

import zoo
from support import wait_until
from zoo.storage.metrics import read_metrics
from zoo.storage.run_directory import RunDirectory

pytestmark = pytest.mark.slow

USER_MODULE = """
import time
import gymnasium
from toy_envs import Reach

class Mine(Reach):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)

gymnasium.register("Mine-v0", "my_env:Mine")
"""
SMALL_SETTINGS = (
    "engine=eager hidden=[32] batch_size=32 learning_rate=1e-2 warmup_steps=100 updates_per_step=0.25 log_every=100"
)


def format_options(settings):
    return " ".join(f"--set {setting}" for setting in f"{SMALL_SETTINGS} {settings}".split())


def read_last_metrics():
    return [{"step": 0}, *read_metrics(Path("run/metrics.csv"))][-1]


def test_two_node_cluster_learns_and_survives_node_loss(sandbox):
    """No node can see `my_env`, and every role is used."""
    Path("my_env.py").write_text(USER_MODULE)
    address = sandbox.start_cluster(workers=1)
    settings = format_options("learners=2 evolve_episodes=20 eval_every=2000 final_episodes=100")
    process = sandbox.start_zoo(
        f"train sac-dist Mine-v0 --import my_env --ray {address} --steps 4000 --out run {settings}"
    )
    wait_until(lambda: read_last_metrics().get("train/generations"), process)
    sandbox.kill_node(sandbox.nodes[1])
    _, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    assert "died, and will start again" in errors and "Traceback" not in errors
    assert read_last_metrics()["step"] == 4000
    assert (
        json.loads(Path("run/agent/config.json").read_text())["score"]["mean_return"] > -0.1
    )  # A random policy: -0.4.
    assert not sandbox.find_remaining_processes("ray::RequestHandler")


def test_local_run_resumes_after_sigint_and_sigkill_and_exports(sandbox, cli):
    directory = RunDirectory(Path("run"))
    settings = format_options("actors=1 recurrent=true burn_in=1 remote_actions=true eval_every=0 checkpoint_every=200")
    process = sandbox.start_zoo(f"train sac-dist Pendulum-v1 --ray local --steps 1e6 --out run {settings}")
    wait_until(lambda: read_last_metrics().get("train/updates"), process)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=900)
    assert process.returncode == 130 and "zoo resume run --ray local" in errors and "Traceback" not in errors
    assert not sandbox.find_remaining_processes(timeout=5)

    stopped_at = directory.list_checkpoint_steps()[-1]
    process = sandbox.start_zoo("resume run --ray local")
    wait_until(lambda: directory.list_checkpoint_steps()[-1] > stopped_at, process)
    process.kill()
    assert not sandbox.find_remaining_processes("raylet/raylet") and not sandbox.find_remaining_processes(
        "ray::RequestHandler", timeout=120
    )

    steps = directory.list_checkpoint_steps()[-1] + 100
    sandbox.zoo(f"resume run --ray local --steps {steps}")
    assert (read_last_metrics()["step"], read_last_metrics()["train/updates"]) == (steps, (steps - 100) / 4)
    assert json.loads(cli("eval run --episodes 1 --json").stdout)["episodes"] == 1
    assert zoo.export("run", "agent.onnx").exists()
