import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

import zoo
from support import have_same_weights, make_tiny_settings, train_tiny, wait_until
from toy_envs import Reach
from zoo.config.parsing import SettingsSource, format_yaml
from zoo.experiments import SeedsError, resume_seeds, train_seeds
from zoo.experiments.config import ExperimentConfig, ExperimentConfigRecord
from zoo.experiments.seeds import SeedsRecord, Sweep
from zoo.registry.plugins import get_registry
from zoo.storage.metrics import read_metrics
from zoo.storage.run_directory import RunDirectory

STATEFUL_ENV = """
import itertools, os, pathlib
import gymnasium as gym
from toy_envs import Reach

resets = itertools.count()

class Drifting(Reach):
    def reset(self, **options):
        self.offset = next(resets)
        return super().reset(**options)

gym.register("Drifting-v0", Drifting)
"""


def read_statuses(directory):
    return {path.name: RunDirectory(path).read_record().status for path in Path(directory).glob("seed-*")}


def write_config(algorithm="ppo", **overrides):
    Path("tiny.yaml").write_text(format_yaml(make_tiny_settings(algorithm, **overrides)))
    return "--config tiny.yaml"


def test_restored_config_keeps_recorded_preset(monkeypatch):
    def set_preset(**values):
        monkeypatch.setattr(
            type(get_registry()), "get_preset_sources", lambda *_: [SettingsSource("the preset", values)]
        )

    set_preset(gamma=0.5, tau=0.5)
    config = ExperimentConfig.create("td3", "Pendulum-v1", None, {"tau": 0.25})
    record, expected = (
        ExperimentConfigRecord.model_validate_json(config.to_record().model_dump_json()),
        config.get_settings(),
    )
    assert ExperimentConfig.restore(record, Path("seeds.json"), None).user_settings == {"tau": 0.25}
    set_preset(gamma=0.9, n_step=3)
    assert ExperimentConfig.restore(record, Path("seeds.json"), None).get_settings() == expected


def test_seeds_match_single_runs_and_resume_extends_all(cli):
    config = write_config(learning_rate=1e-3)
    result = cli(f"train ppo CartPole-v1 {config} --seeds 1,3-4 --jobs 2")
    directory = Path("runs/ppo-CartPole-v1/1")
    assert read_statuses(directory) == dict.fromkeys(["seed-1", "seed-3", "seed-4"], "finished")
    assert [line.split()[0] for line in result.stdout.splitlines()[:5]] == ["seed", "1", "3", "4", "Mean:"]
    for seed in (1, 3, 4):
        assert have_same_weights(
            directory / f"seed-{seed}", train_tiny("ppo", "CartPole-v1", seed=seed, learning_rate=1e-3)
        )
    assert not have_same_weights(directory / "seed-1", directory / "seed-3")

    assert cli(f"resume {directory}").stdout == result.stdout
    assert "already at step 200" in cli(f"resume {directory} --steps 100", status=1).stderr
    assert "already holds" in cli(f"train ppo CartPole-v1 --seeds 5 --out {directory}", status=1).stderr
    cli(f"resume {directory} --steps 300 --jobs 1")
    assert have_same_weights(
        directory / "seed-4", train_tiny("ppo", "CartPole-v1", seed=4, learning_rate=1e-3, steps=300)
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("--seeds 1,1", 1, "repeated"),
        ("--seeds 1,,2", 2, "1,2,3"),
        ("--seeds -1", 2, "1,2,3"),
        ("--seeds 5-1", 2, "upwards"),
        ("--seeds 0-1e9", 2, "at most"),
        ("--seeds one", 2, "whole number"),
        ("--seeds 1,2 --seed 3", 2, "--seed"),
        ("--seeds 1,2 --render", 2, "--render"),
        ("--jobs 2", 2, "needs --seeds"),
        ("--seeds 1,2 --set gama=1", 1, "'gamma'"),
        ("--seeds 1,2 --from nowhere", 1, "nowhere"),
    ],
)
def test_invalid_options_are_rejected_before_writing(cli, command, status, message):
    assert message in cli(f"train ppo CartPole-v1 {command}", status=status).stderr
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_worker_user_error_is_reported_once_and_directory_removed(cli):
    result = cli("train td3 CartPole-v1 --seeds 1-4 --jobs 1 --out out", status=1)
    assert result.stderr.count("continuous actions") == 1
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_failed_seed_keeps_others_and_is_resumed():
    class RaisingCallback(zoo.Callback):
        def on_metrics(self, run, metrics):
            if run.settings.seed == 2:
                raise RuntimeError("the simulator broke")

    with pytest.raises(SeedsError, match=r"2 of 3 seeds are done.*zoo resume out") as error_info:
        train_seeds(
            "ppo",
            "CartPole-v1",
            [1, 3, 2],
            out="out",
            jobs=1,
            callbacks=[RaisingCallback()],
            **make_tiny_settings("ppo"),
        )
    experiment = error_info.value.experiment
    assert [run.settings.seed for run in experiment.runs] == [1, 3]
    assert list(experiment.failures) == [2]
    # Whether the frame has a source line depends on the version of cloudpickle.
    assert re.search(r"in on_metrics\n(    raise .*\n)?RuntimeError: the simulator broke\Z", experiment.failures[2])

    modified_time = Path("out/seed-1/run.json").stat().st_mtime_ns
    runs = resume_seeds("out", progress=False).runs
    assert [run.settings.seed for run in runs] == [1, 3, 2]
    assert runs[0].score == experiment.runs[0].score
    assert Path("out/seed-1/run.json").stat().st_mtime_ns == modified_time
    assert have_same_weights(runs[2], train_tiny("ppo", "CartPole-v1", seed=2))


@pytest.mark.slow
def test_worker_crash_fails_only_its_seed():
    class CrashingCallback(zoo.Callback):
        def on_start(self, run):
            if run.settings.seed == 1:
                os._exit(3)

    with pytest.raises(SeedsError) as error_info:
        train_seeds(
            "ppo", "CartPole-v1", [1, 2], out="out", jobs=1, callbacks=[CrashingCallback()], **make_tiny_settings("ppo")
        )
    assert "exit code 3" in error_info.value.experiment.failures[1]
    assert read_statuses("out") == {"seed-1": "failed", "seed-2": "finished"}


@pytest.mark.slow
def test_module_state_does_not_leak_between_seeds(cli):
    Path("drifting.py").write_text(STATEFUL_ENV)
    command = f"train ppo drifting:Drifting-v0 {write_config()}"
    subprocess.run([sys.executable, "-m", "zoo", *command.split(), "--seed=2", "--out=alone"], check=True)
    cli(f"{command} --seeds 1,2 --jobs 1 --out out")
    assert have_same_weights("out/seed-2", "alone")


@pytest.mark.slow
def test_workers_receive_script_environment_and_encoder(monkeypatch):
    monkeypatch.setitem(gym.registry, "Scripted-v0", gym.envs.registration.EnvSpec("Scripted-v0", lambda: Reach(2)))

    def encoder(space):
        return nn.Linear(space.shape[0], 3)

    zoo.register_encoder("scripted", encoder)
    settings = make_tiny_settings("ppo", encoder="scripted")
    first = train_tiny("ppo", "Scripted-v0", **settings)
    (run,) = train_seeds("ppo", "Scripted-v0", [5], start_from=first.path, **settings).runs
    assert have_same_weights(run, train_tiny("ppo", "Scripted-v0", seed=5, start_from=first.path, **settings))


@pytest.mark.slow
def test_runs_using_all_cores_are_sequential():
    class LoggingCallback(zoo.Callback):
        def on_start(self, run):
            self.log("start")
            time.sleep(1)

        def on_end(self, run):
            self.log("end")

        def log(self, event):
            with Path("events").open("a") as file:
                print(event, file=file)

    train_seeds(
        "ppo", "CartPole-v1", [1, 2], callbacks=[LoggingCallback()], **make_tiny_settings("ppo", threads=os.cpu_count())
    )
    assert Path("events").read_text().split() == ["start", "end", "start", "end"]


@pytest.mark.slow
@pytest.mark.parametrize("stop_method", ["ctrl-c", "terminate", "kill"])
def test_resume_after_signal_matches_uninterrupted_runs(cli, spawn, stop_method):
    settings = {"steps": 4000, "checkpoint_every": 500}
    process = spawn(f"train ppo CartPole-v1 {write_config(**settings)} --seeds 1,2 --jobs 1 --out out")
    wait_until(lambda: len(read_metrics(Path("out/seed-1/metrics.csv"))) > 5, process)
    workers = psutil.Process(process.pid).children(recursive=True)
    if stop_method == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        getattr(process, stop_method)()
    stderr = process.communicate()[1]
    if stop_method != "kill":
        assert process.returncode == (130 if stop_method == "ctrl-c" else 143)
        assert stderr.endswith("To go on: zoo resume out\n")
    alive = psutil.wait_procs(workers, timeout=5)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert read_statuses("out") == {"seed-1": "failed" if stop_method == "kill" else "interrupted"}

    cli("resume out --jobs 1")
    for seed in (1, 2):
        assert have_same_weights(f"out/seed-{seed}", train_tiny("ppo", "CartPole-v1", seed=seed, **settings))


@pytest.mark.slow
def test_cluster_receives_local_modules_and_returns_directories(sandbox):
    Path("far.py").write_text("import gymnasium as gym\ngym.register('Far-v0', 'near:Pole', max_episode_steps=50)")
    Path("near.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv\nclass Pole(CartPoleEnv): ...")
    address = sandbox.start_cluster(workers=1)
    sandbox.zoo(f"train ppo far:Far-v0 {write_config()} --seeds 1,2 --ray {address} --out out")
    assert read_statuses("out") == {"seed-1": "finished", "seed-2": "finished"}
    assert have_same_weights("out/seed-2", train_tiny("ppo", CartPoleEnv, seed=2, max_episode_steps=50))

    process = sandbox.start_zoo(f"resume out --steps 10M --import far --ray {address}")
    while not process.stderr.readline().startswith("seed "):
        assert process.poll() is None
    process.terminate()
    assert f"zoo resume out --import far --ray {address}" in process.communicate()[1]
    record = json.loads(Path("out/seed-1/run.json").read_text())
    assert record["status"] == "interrupted"
    assert RunDirectory(Path("out/seed-1")).list_checkpoint_steps()[-1] == record["step"] > 200


def test_new_total_gives_unstarted_seeds_the_derived_defaults_of_started_ones():
    base = ExperimentConfig.create("sac", Reach, None, {"steps": 60, "eval_every": 0})
    zoo.train("sac", Reach, steps=60, eval_every=0, seed=1, out="out/seed-1", progress=False)
    record = SeedsRecord(setup=base.to_record(), seeds=(1, 2), new_total=200_000)
    settings = list(Sweep(base, Path("out"), record, reporter=None).jobs)[-1].config.merge_settings()
    assert (settings.seed, settings.steps, settings.warmup_steps, settings.updates_per_step) == (2, 200_000, 1000, 1)
