"""plugins/zoo-tqc, the example of a plugin that is a distribution of its own."""

import ast
import json
import math
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch

import zoo
from support import start_loop
from zoo.nn import SquashedGaussian
from zoo.plugin import Transitions
from zoo.storage.environment.restoring import import_user_modules

pytestmark = pytest.mark.usefixtures("rediscover")

SOURCE = Path(__file__).parents[2] / "plugins" / "zoo-tqc"


@pytest.fixture
def tqc(monkeypatch):
    """Return a function that builds a learner for Pendulum-v1, with no need for the plugin to be installed."""
    monkeypatch.syspath_prepend(SOURCE)
    import_user_modules(["zoo_tqc"])

    def build(**settings):
        with start_loop("tqc", "Pendulum-v1", **settings) as loop:
            return loop.learner

    return build


def set_quantiles(critics, quantiles):
    """Make each critic give its row of `quantiles`, for any input."""
    with torch.no_grad():
        critics.mlp.weight1.zero_()
        critics.mlp.bias1.copy_(torch.tensor(quantiles)[:, None])


def fix_log_prob(monkeypatch, value):
    monkeypatch.setattr(
        SquashedGaussian, "sample_with_log_prob", lambda self: (self.mode(), 0 * self.mean[:, 0] + value)
    )


def make_batch(reward, discount):
    obs = {"obs": torch.zeros(len(reward), 3)}
    return Transitions(obs, torch.zeros(len(reward), 1), torch.tensor(reward), obs, torch.tensor(discount))


def test_quantile_huber_loss_value_and_gradient(tqc):
    from zoo_tqc.learner import quantile_huber_loss

    # The quantiles 0 and 2 have the levels 1/4 and 3/4. Against the targets 0.5 and 4:
    #   0 is 0.5 low: 0.125 * 1/4     0 is 4 low: 3.5 * 1/4
    #   2 is 1.5 high: 1 * (1 - 3/4)  2 is 2 low: 1.5 * 3/4
    quantiles = torch.tensor([[[0.0, 2.0]]], requires_grad=True)
    loss = quantile_huber_loss(quantiles, torch.tensor([[0.5, 4.0]]))
    assert loss.item() == pytest.approx((0.03125 + 0.875 + 0.25 + 1.125) / 4)
    loss.backward()
    assert quantiles.grad.flatten().tolist() == pytest.approx([(-0.125 - 0.25) / 4, (0.25 - 0.75) / 4])


@pytest.mark.parametrize(("dropped", "expected_quantiles"), [(0, [1, 2, 3, 7, 8, 9]), (1, [1, 2, 3, 7]), (2, [1, 2])])
def test_targets_truncate_pooled_quantiles(dropped, expected_quantiles, tqc, monkeypatch):
    learner = tqc(quantiles=3, dropped=dropped)
    set_quantiles(learner.target_critics.network, [[9.0, 7.0, 8.0], [2.0, 3.0, 1.0]])
    fix_log_prob(monkeypatch, -2)
    targets = learner.targets(make_batch(reward=[10.0, 5.0], discount=[0.5, 0.0]), temperature=torch.tensor(0.5))
    assert targets.tolist() == [
        [10 + 0.5 * (value + 0.5 * 2) for value in expected_quantiles],
        [5] * len(expected_quantiles),
    ]


@pytest.mark.parametrize(("log_prob", "direction"), [(3, 1), (0.5, -1)])
def test_update_losses_targets_and_temperature(log_prob, direction, tqc, monkeypatch):
    learner = tqc(critics=3, quantiles=2, dropped=1, tau=0.25, initial_temperature=0.5, learning_rate=1e-4)
    set_quantiles(learner.critics, [[0.0, 2.0], [0.0, 2.0], [0.0, 2.0]])
    set_quantiles(learner.target_critics.network, [[4.0, 6.0], [4.0, 6.0], [4.0, 6.0]])
    fix_log_prob(monkeypatch, log_prob)
    metrics = learner.update(make_batch(reward=[4.0], discount=[0.0]))
    assert metrics["critic_loss"].item() == pytest.approx((3.5 / 4 + 1.5 * 3 / 4) / 2)
    # The actor loss uses the mean of all the quantiles, which is 1.
    assert metrics["actor_loss"].item() == pytest.approx(0.5 * log_prob - 1, abs=1e-2)
    assert learner.target_critics.network.mlp.bias1.flatten().tolist() == pytest.approx([3, 5] * 3, abs=1e-3)
    # Adam's first step is the learning rate: up where the entropy is below -1, else down.
    assert learner.log_temperature.item() == pytest.approx(math.log(0.5) + direction * 1e-4, abs=1e-6)


def test_dropping_all_quantiles_is_rejected(tqc):
    with pytest.raises(zoo.ZooError, match="should be below quantiles"):
        tqc(quantiles=2, dropped=2)


def test_plugin_imports_only_public_api_and_has_no_dependencies():
    nodes = [node for path in SOURCE.glob("zoo_tqc/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in modules if module.startswith("zoo")} == {"zoo.nn", "zoo.plugin", "zoo_tqc"}
    assert tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]["dependencies"] == []


@pytest.mark.slow
def test_pip_install_train_check_and_uninstall(in_new_venv):
    if "tqc" in metadata.entry_points(group="zoo").names:
        pytest.skip("zoo-tqc is installed where the tests run")
    assert "Unknown algorithm 'tqc'" in in_new_venv("zoo", "info", "tqc", status=1).stderr

    in_new_venv("pip", "install", "--no-index", "--no-build-isolation", SOURCE)
    assert "tqc" not in metadata.entry_points(group="zoo").names
    in_new_venv("zoo", "train", "tqc", "Pendulum-v1", "--out", "run")
    config = json.loads(Path("run/agent/config.json").read_text())
    assert (config["algorithm"]["distribution"], config["settings"]["engine"]) == ("zoo-tqc", "compiled")
    assert config["score"]["mean_return"] > -170
    assert "skipped" not in in_new_venv("zoo", "plugin", "check", "tqc").stdout

    in_new_venv("pip", "uninstall", "--yes", "zoo-tqc")
    assert "tqc" not in in_new_venv("zoo", "list").stdout
    assert "It came from 'zoo-tqc'" in in_new_venv("zoo", "eval", "run", status=1).stderr
