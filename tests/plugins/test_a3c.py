import os
import signal
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import zoo
from known_learners import TWO_CHOICES, flatten_parameters, make_learner, make_rollout, run_update
from support import load_weights, train_tiny
from toy_envs import UNIT, Faulty, Noise
from zoo.parallel.worker import WorkerError
from zoo.storage.metrics import read_metrics
from zoo_a3c.shared import LocalWeights


class StepLoggingEnv(Noise):
    """Logs each step to a file named after its process, with a sample from each RNG."""

    def __init__(self, directory, *args):
        super().__init__(*args)
        self.path = Path(directory, f"{os.getpid()}.steps")

    def step(self, action):
        with self.path.open("a") as file:
            file.write(f"{self.np_random.random()} {np.random.random()} {torch.rand(1, dtype=torch.float64).item()}\n")
        return super().step(action)


class EpisodeCounter(zoo.Callback):
    def __init__(self):
        self.by_env = Counter()

    def on_episode(self, run, episode):
        self.by_env[episode.env_index] += 1


def read_steps_by_process(directory):
    return {int(path.stem): path.read_text().splitlines() for path in directory.glob("*.steps")}


def find_workers(process):
    return [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]


def test_push_adds_local_step_to_shared_weights():
    first, second = (make_learner("a3c", TWO_CHOICES, learning_rate=rate) for rate in (0.1, 0.01))
    shared = torch.zeros(len(flatten_parameters(first)))
    copies = [LocalWeights(learner, shared) for learner in (first, second)]
    for learner in (first, second):
        run_update(learner, make_rollout([1], [1], [1], [0], "x"))
    assert not shared.any()
    for copy in copies:
        copy.push()
    # Adam's first step equals its learning rate: towards action 1, and a higher value.
    assert shared.tolist() == pytest.approx([-0.11, 0.11, -0.11, 0.11, 0.11, 0.11], abs=1e-4)
    assert flatten_parameters(second).tolist() == shared.tolist() != flatten_parameters(first).tolist()


def test_info_reports_irreproducibility(cli):
    assert "A seed does not reproduce" in cli("info a3c").stdout


@pytest.mark.slow
def test_workers_split_steps_exactly_and_resume(tmp_path):
    observations = spaces.Dict(far=spaces.Box(999, 1001, (1,)), at=spaces.Discrete(3, start=-1))
    env, episodes = partial(StepLoggingEnv, tmp_path, observations, spaces.Tuple([TWO_CHOICES, UNIT])), EpisodeCounter()
    run = train_tiny("a3c", env, workers=3, n_envs=2, steps=1001, rollout_steps=5, callbacks=[episodes])
    steps = read_steps_by_process(tmp_path)
    assert len(steps) == 3 and os.getpid() not in steps and not find_workers(psutil.Process())
    assert sum(map(len, steps.values())) == run.step == 1000
    assert len({draw for lines in steps.values() for line in lines for draw in line.split()}) == 3 * 1000
    assert episodes.by_env.keys() == set(range(6))
    before, updates = load_weights(run), read_metrics(run.path / "metrics.csv")[-1]["train/updates"]
    assert 90 <= updates <= 100
    assert [array.item() for name, array in before.items() if name.endswith(".mean")] == pytest.approx([1000], abs=0.5)

    # With no further learning, the final weights must be those of the checkpoint.
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("learning_rate: 0.002..0.0", "learning_rate: 0"))
    run = zoo.resume(run.path, env=env, steps=1200, progress=False)
    assert run.settings.learning_rate.start == 0
    assert sum(map(len, read_steps_by_process(tmp_path).values())) == run.step == 1200
    assert all(np.array_equal(load_weights(run)[name], before[name]) for name in before if name.startswith("actor."))
    assert read_metrics(run.path / "metrics.csv")[-1]["train/updates"] > updates


@pytest.mark.slow
def test_disabled_evaluation_uses_one_worker_with_script_encoder(tmp_path):
    zoo.register_encoder("a3c-norm", lambda space: torch.nn.BatchNorm1d(space.shape[0]))
    run = train_tiny("a3c", partial(StepLoggingEnv, tmp_path), encoder="a3c-norm", whole_episodes=True, rollout_steps=1)
    assert len(read_steps_by_process(tmp_path)) == 1
    assert load_weights(run)["actor.encoder.network.num_batches_tracked"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("raise", WorkerError, "the simulator broke"), ("exit", zoo.ZooError, "exit code 3")],
)
def test_worker_failure_ends_run(fault, error, message):
    with pytest.raises(error, match=message):
        train_tiny("a3c", partial(Faulty, fault), workers=2, steps=10**6)
    assert not find_workers(psutil.Process())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("stop_method", ["ctrl-c", "kill"])
def test_stopped_run_leaves_no_worker(stop_method, spawn):
    process = spawn("train a3c CartPole-v1 --steps 1e8 --engine eager --set log_every=100 --out run")
    while not read_metrics(Path("run/metrics.csv")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    assert len(find_workers(psutil.Process(process.pid))) == 2
    if stop_method == "kill":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT)
    # Workers hold the pipes too, so these close only when every process has ended.
    _, errors = process.communicate(timeout=120)
    if stop_method == "ctrl-c":
        assert process.returncode == 130 and "Traceback" not in errors
        assert Path("run/checkpoints", str(zoo.load("run").config.steps_trained)).is_dir()
