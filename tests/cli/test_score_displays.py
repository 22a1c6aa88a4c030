import json
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo
from support import train_tiny
from toy_envs import Constant, Faulty
from zoo.cli.experiments import print_seeds
from zoo.experiments import Experiment, Tuning
from zoo.experiments.tuning.objective import Objective
from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import AlgorithmRecord, EnvRecord, Score
from zoo.storage.run_directory import RunDirectory, RunRecord
from zoo.training.progress import ThroughputMeter

TINY_OPTIONS = "--steps 20 --set eval_every=0 --set hidden=8"


def store_run(name="1", mean_return=2e-5, goal=None, status="finished", max_episode_steps=None, **score_fields):
    directory = RunDirectory.create(Path("runs", name), "td3", "Maze-v0")
    score = Score(mean_return=mean_return, std_return=0, episodes=2, mean_length=1, **score_fields)
    algorithm = AlgorithmRecord(name="td3", distribution="zoo-rl", version="1")
    environment = EnvRecord(id="Maze-v0", max_episode_steps=max_episode_steps)
    directory.write_record(RunRecord(algorithm=algorithm, environment=environment, status=status, score=score))
    directory.config.write_text(f"steps: {name}")
    return zoo.Run(
        directory.path, "td3", "Maze-v0", get_registry().get_algorithm("td3").settings(goal=goal), score=score
    )


def get_line(output, text):
    return next(" ".join(line.split()) for line in output.splitlines() if text in line)


@pytest.mark.parametrize(("value", "expected"), [(2e-5, "2.00e-05"), (0.96, "0.960"), (-1234.56, "-1234.6")])
def test_progress_shows_significant_digits_and_truncation(value, expected):
    run = store_run(mean_return=value, cut_episodes=1)
    run.recent_return = value
    assert ThroughputMeter(run).format_status(run).endswith(f"return {expected}  eval {expected} (truncated)")


@pytest.mark.parametrize("kind", ["runs", "agents"])
def test_list_marks_modified_environments_and_nonstandard_scores(kind, cli):
    store_run("1", max_episode_steps=5, source="training")
    store_run("2", mean_return=0.96, cut_episodes=1)
    table = cli(f"list {kind}").stdout
    assert "Maze-v0 (modified) 0 2.00e-05 ±" in get_line(table, "runs/1") and "(training)" in get_line(table, "runs/1")
    assert "Maze-v0 0 0.960 ±" in get_line(table, "runs/2") and "(truncated)" in get_line(table, "runs/2")
    entries = [each for each in json.loads(cli(f"list {kind} --json").stdout) if each["environment"] == "Maze-v0"]
    marks = {(each["is_modified"], each["score_source"], each["truncated_episodes"]) for each in entries}
    assert marks == {(True, "training", 0), (False, "evaluation", 1)}


def test_report_shows_significant_digits_and_marks_nonstandard_scores(cli):
    store_run("1", max_episode_steps=5, cut_episodes=1)
    store_run("2", mean_return=500, max_episode_steps=5, source="training")
    table = cli("report runs").stdout
    assert table.startswith("Maze-v0 (modified)\n")
    assert "1 (1 truncated) 2.00e-05" in get_line(table, "steps=1")
    assert "1 (1 scored in training) 500.0" in get_line(table, "steps=2")


def test_seeds_table_and_tuning_verdict_mark_truncation_and_missed_goal(capsys):
    truncated = Experiment(Path("a"), [store_run("1", mean_return=3, goal=9, cut_episodes=1)])
    print_seeds(truncated)
    output = capsys.readouterr().out
    assert "1 truncated, did not reach the goal" in output and "Mean:   3.000 (truncated)" in output
    complete = Experiment(Path("b"), [store_run("2", mean_return=2)])
    tuning = Tuning(Path(), {}, 1, 2, truncated, complete, Objective(None), "")
    assert "return 3 (truncated) against return 2," in tuning.verdict


def test_train_reports_missed_goal(cli):
    assert "but did not reach the goal of 5." in cli(f"train td3 Pendulum-v1 {TINY_OPTIONS} --goal 5").stdout


def test_list_status_of_crashed_killed_and_live_runs(cli):
    with pytest.raises(RuntimeError, match="the simulator broke"):
        train_tiny("td3", Faulty, out="runs/1")
    assert json.loads(Path("runs/1/run.json").read_text())["status"] == "failed"
    store_run("2", status="training")
    with RunDirectory(store_run("3", status="training").path).hold_lock():
        statuses = {each["path"]: each["status"] for each in json.loads(cli("list runs --json").stdout)}
    assert statuses == {"runs/1": "failed", "runs/2": "failed", "runs/3": "training"}


def test_run_command_falls_back_to_python_for_callable_wrapper():
    assert train_tiny("td3", "Pendulum-v1", steps=5, out="plain").command("eval") == "zoo eval plain"
    wrapped = train_tiny("td3", "Pendulum-v1", steps=5, wrappers=[lambda env: env], out="wrapped")
    assert wrapped.command("eval").startswith('in Python, zoo.evaluate("wrapped"')


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**58)])
def test_allocation_failure_is_one_line_error(allocate):
    class Allocating(Constant):
        def step(self, action):
            allocate()

    with pytest.raises(zoo.ZooError, match=r"\ATraining ran out of memory \(.*allocate.*\)\. Lower buffer_size.*\Z"):
        train_tiny("td3", Allocating)
