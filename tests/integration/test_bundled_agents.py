import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import pytest

import zoo
from support import train_tiny
from zoo.hub.locate import BUNDLED_DIRECTORY, list_bundled_agents
from zoo.registry.plugins import get_registry
from zoo.utils.files import make_directory_name
from zoo.utils.version import DISTRIBUTION

AGENTS = dict(list_bundled_agents())
EXTRA_MODULES = {"box2d": "Box2D", "mujoco": "mujoco"}


def get_env_family(config):
    spec = gym.registry.get(config.environment.id)
    return spec.entry_point.split(".")[2] if spec and str(spec.entry_point).startswith("gymnasium.") else None


def make_param(directory):
    is_slow = get_env_family(AGENTS[directory]) not in ("classic_control", "toy_text")
    return pytest.param(directory, id=directory.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("directory", [make_param(directory) for directory in AGENTS])
def test_bundled_agent_score_matches_card(directory):
    config, card = AGENTS[directory], (directory / "README.md").read_text()
    if not find_spec(EXTRA_MODULES.get(get_env_family(config), "zoo")):
        pytest.skip("Its extra is not installed.")
    claim = re.search(r"\*\*(\S+) ± (\S+) over (\d+) episodes\*\*.* seeds (\d+) to", card)
    mean, std, episodes, seed = map(float, claim.groups())
    assert config.score.summary() in claim[0]
    assert f"zoo train {config.algorithm.name} {config.environment.id} " in card
    assert (directory.name, config.seed) == (make_directory_name(config.algorithm.name, config.environment.id), 0)

    score = zoo.evaluate(directory, episodes=int(episodes), seed=int(seed))
    # Another processor's rounding can change a trajectory, so allow three standard errors of a new sample.
    tolerance = 3 * std * (2 / episodes) ** 0.5
    assert score.mean_return == pytest.approx(mean, abs=max(tolerance, 0.02 * abs(mean)))


def test_algo_env_resolves_to_newest_run_then_bundled_agent(cli):
    assert "the bundled agent td3-Pendulum-v1" in cli("eval TD3 pendulum --episodes 1").stderr
    assert re.search("the bundled agent .*-Pendulum-v1", cli("enjoy --episodes 1").stderr)
    run = train_tiny("td3", "Pendulum-v1")
    assert zoo.load("td3", "Pendulum-v1").path == run.path / "agent"
    assert f"Using {run.path}" in cli("enjoy --episodes 1").stderr


def test_missing_agent_errors(cli):
    run = train_tiny("ppo", "CartPole-v1")
    assert f"Name one, such as {run.path}." in cli("enjoy runs", status=1).stderr
    assert "Did you mean 'td3'?" in cli("enjoy td4 Pendulum-v1", status=1).stderr
    assert re.search(
        r"agents from .*td3.*\nTrain one: zoo train dqn Pendulum-v1", cli("enjoy dqn Pendulum-v1", status=1).stderr
    )


def test_list_agents_shows_runs_then_bundled_agents(cli):
    run = train_tiny("td3", "Pendulum-v1")
    entries = json.loads(cli("list agents --json").stdout)
    assert [Path(each["path"]) for each in entries] == [run.path / "agent", *AGENTS]
    score = AGENTS[BUNDLED_DIRECTORY / "td3-Pendulum-v1"].score
    assert re.search(
        rf"td3 +Pendulum-v1 .* {score.mean_return:.1f} ± {score.std_return:.1f} +shipped", cli("list agents").stdout
    )


def test_list_and_info_import_no_heavy_modules():
    script = """
import sys
from zoo.cli import main
for line in ("list agents", "info td3 Pendulum-v1"):
    main(line.split(), standalone_mode=False)
assert not {"torch", "gymnasium", "huggingface_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_bundled_agents_coverage_and_size():
    built_in = {
        name
        for name in get_registry().get_algorithm_names()
        if get_registry().get_provider(name)[0].distribution == DISTRIBUTION
    }
    assert {config.algorithm.name for config in AGENTS.values()} == built_in
    assert {"classic_control", "toy_text", "mujoco"} <= set(map(get_env_family, AGENTS.values()))
    assert {"LunarLander-v3", "LunarLanderContinuous-v3"} <= {config.environment.id for config in AGENTS.values()}
    files = [path for directory in AGENTS for path in directory.iterdir()]
    assert {path.name for path in files} == {"README.md", "config.json", "curve.png", "model.safetensors"}
    assert len(AGENTS) >= 20
    assert sum(path.stat().st_size for path in files) < 5_000_000
