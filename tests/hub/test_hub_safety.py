"""Tests that push and pull publish no secrets, overwrite no data and hide no errors, against the fake Hub."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

import zoo
from saved_files import read_files, replace_config, rewrite_as_format_1, run_failing_command
from sharing_plugin import ScaleReward, train_configurable
from support import train_tiny
from zoo.storage.card import render_card
from zoo.storage.environment.redaction import is_private_setting

pytestmark = pytest.mark.usefixtures("hub", "fresh_registry")

NAMED_SECRETS = {name: f"hunter{name}" for name in ("passphrase", "db_pass", "pw", "login", "wandb_key")}
NAMED_SECRETS |= {"pin": 4821, "headers": {"X-Key": "hunterheader"}}
UNLISTED_SECRETS = {"motto": "huntermotto", "table": {"hunterkey": 1}, "blob": (b"hunter",), "account": 482148214821}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return train_configurable(out=tmp_path_factory.mktemp("configurable") / "run").path / "agent"


@pytest.fixture(scope="module")
def files(agent):
    return read_files(agent)


@pytest.fixture
def sleep(monkeypatch):
    monkeypatch.setattr("zoo.hub.failures.time", mock := Mock())
    return mock.sleep


def read_uploaded_text(hub, name="ada/a"):
    return (hub.repos[name].files["README.md"] + hub.repos[name].files["config.json"]).decode()


def test_push_publishes_text_kwargs_only_by_name(cli, hub):
    kwargs = NAMED_SECRETS | UNLISTED_SECRETS | {"mode": "hard", "data": "maps/a.csv", "reward": 2}
    run = train_configurable(env_kwargs=kwargs, wrappers=[partial(ScaleReward, factor=3, label="hunterlabel")])
    for name in ("config.json", "README.md"):
        assert "hunter" not in (run.path / "agent" / name).read_text()
    assert not any(f"hunter{name}" in (run.path / "run.json").read_text() for name in [*NAMED_SECRETS, "header"])

    output = cli(f"push {run.path} ada/a").stdout
    assert "Published arguments: reward=2 'sharing_plugin:ScaleReward(factor=3, label=...)'\n" in output
    assert not any(
        text in read_uploaded_text(hub) + output for text in ("hunter", "4821", "mode=hard", '"hard"', "maps")
    )

    assert "Did you mean 'mode'" in run_failing_command(cli, f"push {run.path} ada/a --publish-kwarg mod")
    for given in ("", "--env-kwarg data=maps/b.csv"):
        assert "--env-kwarg data=VALUE" in run_failing_command(
            cli, f"push {run.path} ada/a --publish-kwarg data {given}"
        )
    output = cli(f"push {run.path} ada/a --publish-kwarg mode --publish-kwarg data --env-kwarg data=maps/a.csv").stdout
    assert "Published arguments: mode=hard reward=2 data=maps/a.csv " in output
    assert zoo.load("hf://ada/a").config.environment.kwargs == {"mode": "hard", "reward": 2, "data": "maps/a.csv"}
    assert "hunter" not in read_uploaded_text(hub)


def test_plugin_setting_with_secret_name_is_private():
    assert [is_private_setting(name, "word") for name in ("db_pass", "wandbKey", "pass_mode")] == [True, True, False]


def test_push_publishes_builtin_text_kwargs(hub):
    run = train_tiny("dqn", "FrozenLake-v1", steps=4, env_kwargs={"map_name": "8x8"})
    (run.path / "agent/replay.mp4").write_bytes(b"video")
    zoo.push(run.path, "ada/a")
    assert "--env-kwarg map_name=8x8" in read_uploaded_text(hub)


def test_push_redacts_format_1_agent(hub, agent):
    copy = shutil.copytree(agent, Path("agent"))
    rewrite_as_format_1(Path(), kwargs={"passphrase": "hunter2", "pin": 4821, "motto": "hunter3", "reward": 2})
    (copy / "README.md").write_text("zoo train --env-kwarg passphrase=hunter2 --env-kwarg motto=hunter3")
    assert zoo.evaluate(copy, episodes=1).mean_return == 2
    zoo.push(copy, "ada/a")
    assert not any(text in read_uploaded_text(hub) for text in ("hunter", "4821"))


def test_push_refuses_other_model_without_force(cli, hub, agent, files):
    environment = json.loads(files["config.json"])["environment"]
    for name, remote_files in {
        "llm": {"config.json": b'{"model_type": "gpt2"}', "README.md": b"A language model"},
        "sb3": {"ppo-CartPole-v1.zip": b"PK", "replay.mp4": b"video"},
        "other": replace_config(files, environment=environment | {"id": "CartPole-v1"}),
        "modified": replace_config(files, environment=environment | {"kwargs": {"reward": 2}}),
    }.items():
        hub.publish(f"ada/{name}", remote_files)
        assert "The public repository" in run_failing_command(cli, f"push {agent} ada/{name}")
        assert hub.repos[f"ada/{name}"].files == remote_files
        assert "(public)" in cli(f"push {agent} ada/{name} --force").stdout
        assert hub.repos[f"ada/{name}"].files["config.json"] == files["config.json"]
    assert "replay.mp4" not in hub.repos["ada/sb3"].files
    assert "language model" not in read_uploaded_text(hub, "ada/llm")


def test_push_fails_if_parent_commit_moved(cli, hub, agent, files, monkeypatch):
    from huggingface_hub import HfApi

    def commit_after_another_user(*arguments, **keywords):
        hub.publish("ada/a", {"model.safetensors": b"other weights"})
        return create_commit(*arguments, **keywords)

    hub.publish("ada/a", files)
    create_commit = HfApi.create_commit
    monkeypatch.setattr(HfApi, "create_commit", commit_after_another_user)
    assert "changed meanwhile" in run_failing_command(cli, f"push {agent} ada/a")
    assert hub.repos["ada/a"].files == {"model.safetensors": b"other weights"}


def test_second_push_keeps_card_edits(hub, agent):
    def push_and_get_notes(local_notes):
        (copy / "README.md").write_text((agent / "README.md").read_text() + local_notes)
        zoo.push(copy, "ada/a")
        return hub.repos["ada/a"].files["README.md"].decode().rpartition("-->")[2].split()

    def edit_on_hub(old, new):
        remote_files = hub.repos["ada/a"].files
        card = remote_files["README.md"].replace(b"\r", b"").replace(old, new, 1)
        hub.publish("ada/a", remote_files | {"README.md": card.replace(b"\n", b"\r\n")})

    copy = shutil.copytree(agent, Path("copy"))
    assert push_and_get_notes("Draft") == ["Draft"]
    assert push_and_get_notes("Tpyo") == ["Tpyo"]
    edit_on_hub(b"Tpyo", b"Typo")
    edit_on_hub(b"tags:\n", b"license: mit\ntags:\n- robotics\n")
    assert push_and_get_notes("Tpyo") == ["Typo"]
    assert push_and_get_notes("Local") == ["Typo", "Local"]
    metadata = yaml.safe_load(read_uploaded_text(hub).split("\n---\n")[0])
    assert (metadata["license"], metadata["tags"].count("robotics"), metadata["tags"].count("dqn")) == ("mit", 1, 1)


def test_critic_file_is_transferred_and_removed_when_stale(hub, agent):
    copy = shutil.copytree(agent, Path("copy"))
    (copy / "critic.safetensors").write_bytes(b"critic")
    zoo.push(copy, "ada/a")
    assert read_files(zoo.pull("ada/a"))["critic.safetensors"] == b"critic"
    (copy / "critic.safetensors").unlink()
    zoo.push(copy, "ada/a")
    assert "critic.safetensors" not in {*hub.repos["ada/a"].files, *read_files(zoo.pull("ada/a"))}


@pytest.mark.parametrize("failure", [429, 500, "expired", "deleted", "download"])
def test_cached_copy_is_never_pulled_but_plays_with_warning(cli, hub, files, monkeypatch, sleep, failure):
    hub.publish("ada/a", files)
    zoo.load("hf://ada/a")
    hub.publish("ada/a", replace_config(files, seed=7) | {"model.safetensors": b"newer"})
    if failure == "expired":
        monkeypatch.setenv("HF_TOKEN", "hf_expired")
    elif failure == "deleted":
        hub.repos.clear()
    else:
        hub.failing = {"model.safetensors": 403} if failure == "download" else {"ada/a": failure}
    run_failing_command(cli, "pull ada/a")
    assert not Path("a").exists()
    result = cli("eval hf://ada/a --episodes 1")
    assert "Using the cached copy of hf://ada/a" in result.stderr
    assert "Return: 1.00" in result.stdout


def test_pull_replaces_only_unmodified_pull_without_force(cli, hub, agent, files):
    hub.publish("ada/a", replace_config(files, seed=7))
    hub.publish("ada/b", replace_config(files, seed=8))
    shutil.copytree(agent, "trained")
    zoo.pull("ada/b", "other")
    (zoo.pull("ada/a", "edited") / "README.md").write_text("My notes")
    (zoo.pull("ada/a", "recorded") / "replay.mp4").write_text("My video")
    for directory in ("trained", "other", "edited", "recorded"):
        original_files = read_files(directory)
        assert "--force" in run_failing_command(cli, f"pull ada/a -o {directory}")
        assert read_files(directory) == original_files
        cli(f"pull ada/a -o {directory} --force")
        assert read_files(directory) == replace_config(files, seed=7)


def test_load_accepts_commit_git_and_branch_addresses(hub, files):
    hub.publish("ada/a", files)
    first = hub.repos["ada/a"].branches["feature/x"] = hub.repos["ada/a"].head
    hub.publish("ada/a", replace_config(files, seed=7))
    for address in (f"{hub.url}/ada/a/commit/{first}", "hf://ada/a@feature/x", f"{hub.url}/ada/a/tree/feature/x"):
        assert zoo.load(address).config.seed == 0
    assert zoo.load(f"{hub.url}/ada/a.git").config.seed == 7


def test_rate_limit_and_unavailability_are_retried(hub, agent, sleep):
    hub.transient_failures = {"/create": [429, 503], "validate-yaml": [503], "/commit/": [429, 503]}
    zoo.push(agent, "ada/a")
    assert len(hub.repos["ada/a"].commits) == 2
    assert [call.args[0] for call in sleep.call_args_list] == [1, 2, 1, 2, 4]
    assert not any(hub.transient_failures.values())


@pytest.mark.parametrize(
    ("path", "status", "expected"),
    [
        ("validate-yaml", 504, "answered 504 for ada/a (Gateway Timeout). Try again later."),
        ("/commit/", 504, "answered 504 for ada/a (Gateway Timeout). Try again later."),
        ("/commit/", 400, "refuses this request"),
        ("/commit/", 402, "storage"),
        ("/commit/", 413, "too large"),
    ],
)
def test_http_status_maps_to_remedy(cli, hub, agent, path, status, expected):
    hub.failing[path] = status
    message = run_failing_command(cli, f"push {agent} ada/a")
    assert expected in message
    assert ("later" in message) == (status == 504)


def test_xet_connection_error_becomes_zoo_error(hub, agent, files, monkeypatch):
    for method in ("preupload_lfs_files", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.HfApi.{method}", Mock(side_effect=ConnectionError("CAS service error")))
    hub.publish("ada/b", files)
    for transfer in (partial(zoo.push, agent, "ada/a"), partial(zoo.pull, "ada/b")):
        with pytest.raises(zoo.ZooError, match=r"can't be reached \(CAS service error\)"):
            transfer()


def test_error_names_keyword_for_python_caller(hub, files):
    hub.publish("ada/a", files)
    (zoo.pull("ada/a") / "README.md").write_text("Edited")
    with pytest.raises(zoo.ZooError, match=r"with out=, or overwrite it with force="):
        zoo.pull("ada/a")


def test_pushed_card_metadata_equals_local_metadata(hub):
    agent = zoo.load("td3", "Pendulum-v1")
    local, pushed = (render_card(agent.config, True, is_push=is_push) for is_push in (False, True))
    assert "model-index" in local and pushed == local
