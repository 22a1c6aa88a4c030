"""`zoo plugin new`."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import zoo

pytestmark = pytest.mark.usefixtures("rediscover")


def test_template_learns_cartpole(cli, monkeypatch):
    assert "pip install -e ./zoo-my-idea\n" in cli("plugin new My_Idea").stdout
    monkeypatch.syspath_prepend("zoo-my-idea")
    run = zoo.train("my-idea", "CartPole-v1", imports=["zoo_my_idea"], goal=300, progress=False)
    assert run.reached_goal


def test_template_passes_lint_and_has_no_dependencies(cli):
    cli("plugin new zoo-idea --out 'my plugins/first'")
    directory = Path("my plugins/first")
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    assert (project["name"], project["entry-points"]) == ("zoo-idea", {"zoo": {"idea": "zoo_idea"}})
    assert project["dependencies"] == []
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command], cwd=directory, check=True)


@pytest.mark.parametrize("name", ["", "2fast", "../up", "a b", "a--b", 'a"', "é", "a" * 41])
def test_invalid_name_is_rejected(name, cli):
    assert "can't name a plugin" in cli(f"plugin new '{name}'", status=1).stderr
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", ["td3", "PPO", "rl", "atari"])
def test_name_in_use_is_rejected(name, cli):
    """`rl` would make a distribution that replaces zoo itself."""
    assert "already uses the name" in cli(f"plugin new {name}", status=1).stderr
    assert list(Path().iterdir()) == []


def test_existing_files_are_not_overwritten(cli):
    cli("plugin new idea")
    learner = Path("zoo-idea/zoo_idea/learner.py")
    learner.write_text("a week of work")
    assert "not an empty directory" in cli("plugin new idea", status=1).stderr
    assert learner.read_text() == "a week of work"


@pytest.mark.slow
def test_template_installs_with_pip_and_conforms(in_new_venv):
    in_new_venv("zoo", "plugin", "new", "my-idea")
    in_new_venv("pip", "install", "--no-index", "--no-build-isolation", "./zoo-my-idea")
    results = json.loads(in_new_venv("zoo", "plugin", "check", "zoo-my-idea", "--json").stdout)
    assert {(result["algorithm"], result["status"]) for result in results} == {("my-idea", "passed")}
