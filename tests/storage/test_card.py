import re
import shlex
import subprocess
import sys
from functools import partial

import pytest
import yaml
from markdown_it import MarkdownIt

import zoo
from sharing_plugin import Bar, train_layers
from support import have_same_weights, train_tiny
from zoo.config.parsing import parse_literal, split_assignments
from zoo.storage.agent_config import AgentConfig, EnvRecord
from zoo.storage.card import render_card
from zoo.storage.commands import format_reproduction_command

pytestmark = pytest.mark.usefixtures("fresh_registry")

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP_TEXTS = [
    "<script>alert(1)</script>",
    "[link](javascript:x) ![i](x.png)",
    "a | b \\| c",
    "`` ``` *bold* _it_ ~~no~~",
    "x: y # z --- 'q' \"r\" $(true); {a}",
    "null",
    "1. &amp;\u2028---",
]


def read_card(run, directory="agent"):
    return (run.path / directory / "README.md").read_text()


def find_commands(card):
    return {line.split()[1]: line.removeprefix("zoo ") for line in re.findall(r"^zoo .*", card, re.M)}


def test_model_card_parses_metadata(hub):
    from huggingface_hub import ModelCard

    run = train_tiny("ppo", "CartPole-v1", eval_every=1000, final_episodes=4)
    card = ModelCard(read_card(run))
    assert card.data.pipeline_tag == "reinforcement-learning"
    assert {"CartPole-v1", "ppo", "reinforcement-learning", "deep-reinforcement-learning"} <= set(card.data.tags)
    (result,) = card.data.eval_results
    assert (result.dataset_type, result.metric_type) == ("CartPole-v1", "mean_reward")
    assert result.metric_value == f"{run.score.mean_return:.2f} +/- {run.score.std_return:.2f}"
    for fact in (run.score.summary(), "seeds 10000 to 10003", "(curve.png)", "| hidden | `[16]` |", "| torch | "):
        assert fact in card.text


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("td3", "Pendulum-v1", {"gamma": 0.99, "noise": "0.5..0.1@0.5", "env_kwargs": {"g": 5}, "eval_every": 100}),
        ("ppo", "FrozenLake-v1", {"env_kwargs": {"map_name": "8x8"}, "max_episode_steps": 9, "frame_stack": 2}),
        ("ppo", "toy_envs:Reach-v0", {"wrappers": ["toy_envs:Doubled"], "n_envs": 2, "hidden": [], "goal": 5}),
    ],
)
def test_reproduction_command_gives_same_weights(cli, algorithm, env, options):
    run = train_tiny(algorithm, env, seed=3, final_episodes=2, **options)
    cli(f"{find_commands(read_card(run))['train']} --out again")
    assert have_same_weights(run, "again")
    assert AgentConfig.from_directory(run.path / "agent") == zoo.load("again").config


def test_reproduction_command_overrides_newer_preset_setting():
    config = zoo.load("ddpg", "Pendulum-v1").config
    older = {key: value for key, value in config.settings.items() if key != "warmup_hold"}
    assert "--set warmup_hold=1 " in render_card(config.model_copy(update={"settings": older}), True)


@pytest.mark.parametrize(("text", "is_withheld"), [("{name}/{id}", True), ("[a-z]+[0-9]", True), (" padded ", False)])
def test_printed_command_round_trips_text_kwarg(text, is_withheld):
    run = train_tiny("ppo", "Account-v0", steps=1, env_kwargs={"note": text})
    words = shlex.split(run.command("enjoy") if is_withheld else format_reproduction_command(zoo.load(run.path).config))
    assignment = words[words.index("--env-kwarg") + 1]
    assert parse_literal(split_assignments([assignment], "--env-kwarg")["note"]) == text


def test_eval_command_reproduces_card_score(cli, monkeypatch):
    run = train_tiny("td3", "Pendulum-v1", eval_every=100, eval_episodes=2, final_episodes=3)
    for directory in (run.path.absolute() / "agent", run.path.absolute() / "best"):
        monkeypatch.chdir(directory)
        card = (directory / "README.md").read_text()
        assert f"**{cli(find_commands(card)['eval']).stdout.removeprefix('Return: ').strip()}**" in card


def test_python_snippets_run_for_factory_environment():
    make_env = partial(Bar, length=5)
    run = train_tiny("td3", make_env, env_kwargs={"fps": 20}, max_episode_steps=4, learning_rate="1e-3..0")
    play_source, train_source = re.findall(r"```python\n(.*?)```", read_card(run), re.S)
    names = {"make_env": make_env}
    exec(play_source.replace("AGENT", str(run.path)), names)
    assert have_same_weights(run, eval(train_source, names))


@pytest.mark.parametrize("text", MARKUP_TEXTS)
def test_user_text_is_escaped(text):
    config = AgentConfig.from_directory(train_layers(max_episode_steps=5).path / "agent")
    plain = config.model_copy(update={"environment": EnvRecord(id="Plain", imports=("a",), kwargs={"a": 1})})
    with_markup = plain.model_copy(
        update={
            "environment": EnvRecord(id=text, imports=(text,), kwargs={text: 1}),
            "settings": config.settings | {"label": text.replace("/", "") + "\n# Title\n```"},
            "versions": config.versions | {"numpy": text},
        }
    )
    _, metadata, body = re.split(r"(?m)^---$", render_card(with_markup, True), maxsplit=2)
    assert yaml.safe_load(metadata)["tags"][0] == text
    evaluated = config.score.model_copy(update={"source": "evaluation"})
    standard = config.model_copy(update={"environment": EnvRecord(id=text), "score": evaluated})
    metadata = re.split(r"(?m)^---$", render_card(standard, True))[1]
    assert yaml.safe_load(metadata)["model-index"][0]["results"][0]["dataset"]["type"] == text

    def find_tags(body):
        return [tag for tag in re.findall(r"<(/?\w+)", MARKDOWN.render(body)) if tag.lstrip("/") != "code"]

    assert find_tags(body) == find_tags(re.split(r"(?m)^---$", render_card(plain, True), maxsplit=2)[2])
    assert shlex.split(find_commands(body)["train"])[2:7] == [text, "--import", text, "--env-kwarg", f"{text}=1"]


def test_local_card_does_not_import_huggingface_hub():
    """That import reads HF_ENDPOINT and the cache variables once, and users may set them after training."""
    source = """
import sys
from zoo.hub.locate import list_bundled_agents
from zoo.storage.card import render_card
render_card(list_bundled_agents()[0][1], True)
assert "huggingface_hub" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source], check=True)
