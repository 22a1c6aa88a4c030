import json
import os
import pty
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

TINY_OPTIONS = (
    "--steps 120 --set n_envs=1 --set hidden=[8] --set warmup_steps=100 --set eval_episodes=2 --set final_episodes=2"
)
USER_MODULE = """
import gymnasium as gym
import toy_envs

gym.register("Lab/Mine-v0", toy_envs.Reach)
"""


def test_train_then_enjoy_eval_list_and_info(cli):
    trained = cli(f"train TD3 pendulum-v1 {TINY_OPTIONS}")
    assert "Training td3 on Pendulum-v1" in trained.stderr
    assert trained.stdout.splitlines()[-1] == "Next:   zoo enjoy runs/td3-Pendulum-v1/1"
    assert cli("enjoy runs/td3-Pendulum-v1/1 --episodes 2").stdout.count("Episode") == 2

    scored = cli("eval td3 Pendulum-v1 --episodes 2 --json")
    score = json.loads(scored.stdout)
    assert "runs/td3-Pendulum-v1/1/agent" in scored.stderr
    assert f"{score['mean_return']:.1f} ± {score['std_return']:.1f} over {score['episodes']} episodes" in trained.stdout
    (listed,) = json.loads(cli("list runs --json").stdout)
    assert (listed["status"], listed["mean_return"]) == ("finished", score["mean_return"])
    assert "trained for 120 steps" in cli("info runs/td3-Pendulum-v1/1").stdout


def test_local_env_options_are_printed_and_required(cli, spawn):
    Path("my_lab.py").write_text(USER_MODULE)
    rebuild_options = "--import my_lab --wrapper toy_envs:Doubled"
    trained = cli(f"train td3 my_lab:Lab/Mine-v0 --wrapper toy_envs:Doubled --env-kwarg scale=2 {TINY_OPTIONS}")
    assert f"zoo enjoy runs/td3-Lab-Mine-v0/1 {rebuild_options}" in trained.stdout and "is_success" in trained.stdout
    for command in ("eval", "resume"):
        assert rebuild_options in cli(f"{command} runs/td3-Lab-Mine-v0/1 --import my_lab", status=1).stderr
    stdout = spawn(f"eval runs/td3-Lab-Mine-v0/1 --episodes 2 {rebuild_options}").communicate()[0]
    assert stdout.splitlines()[0] in trained.stdout


def test_time_limit_is_saved_with_agent(cli):
    cli(f"train td3 Pendulum-v1 --max-episode-steps 9 --out run {TINY_OPTIONS}")
    assert json.loads(cli("eval run --episodes 1 --json").stdout)["mean_length"] == 9


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train td4 Pendulum-v1", 1, "Did you mean 'td3'"),
        ("train td3 Pendulm-v1", 1, "Did you mean 'Pendulum-v1'"),
        ("train ppo LunarLander-v2", 1, "newest version is LunarLander-v3"),
        ("train td3 Pendulum-v1 --set gama=1", 1, "--set: Unknown setting 'gama'. Did you mean 'gamma'"),
        ("train td3 Pendulum-v1 --set gamma", 1, "KEY=VALUE"),
        ("train td3 Pendulum-v1 --set encoder=mine", 1, "Unknown encoder 'mine'"),
        ("train td3 Pendulum-v1 --steps lots", 2, "whole number"),
        ("train td3 Pendulum-v1 --config absent.yaml", 1, "absent.yaml can't be read"),
        ("train td3 Pendulum-v1 --import absent", 1, "No module 'absent'"),
        ("train td3 Pendulum-v1 --wrapper Doubled", 1, "MODULE:NAME"),
        ("train td3 Pendulum-v1 --env-kwarg wind=1", 1, "takes no argument 'wind'"),
        ("eval runs/absent", 1, "does not exist"),
        ("resume .", 1, "not a run directory"),
    ],
)
def test_user_error_prints_message_and_writes_nothing(cli, tmp_path, line, status, message):
    result = cli(line, status)
    assert message in result.stderr.splitlines()[-1] and not result.stdout
    assert not list(tmp_path.iterdir())


def test_info_and_version(cli):
    assert "policy_delay" in cli("info td3").stdout
    assert json.loads(cli("info ppo --json").stdout)["settings"]["clip"]["default"] == 0.2
    assert cli("--version").stdout == f"zoo, version {metadata.version('zoo-rl')}\n"


@pytest.mark.parametrize("line", ["--help", "list", "list runs", "info td3", "train td4 X", "train td3 X --set x=1"])
def test_fast_commands_import_no_heavy_library(line, spawn):
    process = spawn(line, PYTHONPROFILEIMPORTTIME="1")
    imported = process.communicate()[1]
    assert process.returncode == (1 if line.startswith("train") else 0), imported[-1000:]
    modules = {row.rpartition("|")[2].strip() for row in imported.splitlines()}
    assert "click" in modules and not modules & {"torch", "gymnasium", "numpy", "matplotlib"}


def test_progress_bar_on_terminal():
    primary_fd, secondary_fd = pty.openpty()
    line = f"train td3 Pendulum-v1 {TINY_OPTIONS} --max-episode-steps 10".split()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    command = [sys.executable, "-m", "zoo", *line]
    subprocess.run(command, stderr=secondary_fd, stdout=subprocess.DEVNULL, env=environment, check=True)
    os.close(secondary_fd)
    output = os.read(primary_fd, 2**16).decode(errors="replace")
    os.close(primary_fd)
    assert all(text in output for text in ("━", "120/120", "steps/s", "return", "left"))
