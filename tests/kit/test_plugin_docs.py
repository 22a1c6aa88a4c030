"""The examples in docs/plugins.md work as they are written."""

import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import zoo
import zoo.nn
import zoo.plugin
from support import StopAt, have_same_weights, load_weights, train_tiny
from zoo.kit.checks import CHECKS
from zoo.registry.hooks import ARGUMENTS

pytestmark = pytest.mark.usefixtures("rediscover")

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_tutorial_diffs_add_working_setting(cli, monkeypatch):
    cli("plugin new my-idea")
    for name, diff in zip(["__init__.py", "learner.py"], find_code_blocks("diff"), strict=True):
        path, lines = Path("zoo-my-idea/zoo_my_idea", name), diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    monkeypatch.syspath_prepend("zoo-my-idea")
    assert "The weight of the value loss." in cli("info my-idea --import zoo_my_idea").stdout
    runs = [train_tiny("my-idea", "CartPole-v1", value_weight=weight) for weight in (0.25, 1)]
    assert not have_same_weights(*runs)


def test_hooks_example(monkeypatch):
    source, _ = find_code_blocks("python")
    Path("extras.py").write_text(source)
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    monkeypatch.setenv("WANDB_PROJECT", "moon")
    run = train_tiny("td3", "Moon/Pendulum-v0", imports="extras")

    assert load_weights(run)["actor.encoder.network.0.weight"].shape == (32, 3)
    assert wandb.init.call_args.kwargs["config"]["encoder"] == "normed"
    remote = wandb.init.return_value
    assert [call.kwargs["step"] for call in remote.log.call_args_list] == [100, 200]
    remote.finish.assert_called_once()


def test_sampler_example(cli):
    _, source = find_code_blocks("python")
    Path("recent.py").write_text(source)
    assert "recent_steps" in cli("info td3-recent --import recent").stdout
    run = train_tiny("td3-recent", "Pendulum-v1", recent_steps=20)
    assert not have_same_weights(run, train_tiny("td3-recent", "Pendulum-v1", recent_steps=1000))
    stopped = train_tiny("td3-recent", "Pendulum-v1", recent_steps=20, callbacks=[StopAt(100)])
    assert stopped.step < run.step
    assert have_same_weights(run, zoo.resume(stopped.path, progress=False))


@pytest.mark.parametrize(
    "names",
    [zoo.plugin.__all__, zoo.nn.__all__, CHECKS, [f"register_{kind}" for kind in ARGUMENTS]],
    ids=["zoo.plugin", "zoo.nn", "checks", "hooks"],
)
def test_page_mentions_all_public_names(names):
    in_code = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE))))
    assert sorted(set(names) - in_code) == []
