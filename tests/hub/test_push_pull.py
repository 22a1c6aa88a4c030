"""Tests of push and pull, with the real huggingface_hub client and a fake server on loopback."""

import json
import os
import socket
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest

import zoo
from fake_hub_server import READ_TOKEN, WRITE_TOKEN, Handler, HttpError, Repository
from saved_files import read_files, replace_config, run_failing_command
from sharing_plugin import Bar, train_layers
from support import train_tiny

pytestmark = pytest.mark.usefixtures("hub", "fresh_registry")

ALL_FILES = {"README.md", "config.json", "critic.safetensors", "curve.png", "model.safetensors", "replay.mp4"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny("td3", "Art/Bar-v0", out=tmp_path_factory.mktemp("bar") / "run").path


@pytest.fixture(scope="module")
def files(run):
    return read_files(run / "agent")


def compute_actions(agent):
    return agent.act(np.random.default_rng(0).uniform(990, 1010, (20, 3)))


def test_push_pull_round_trip_preserves_actions(cli, spawn, hub, tmp_path):
    options = "--import sharing_plugin --wrapper toy_envs:Doubled"
    run = train_tiny("ppo", "Art/Bar-v0", imports=["sharing_plugin"], wrappers=["toy_envs:Doubled"], frame_stack=2)
    assert f"zoo enjoy hf://ada/bar {options}" in cli(f"push {run.path} ada/bar {options}").stdout
    assert set(hub.repos["ada/bar"].files) == {".gitattributes", *ALL_FILES}
    assert len(hub.repos["ada/bar"].commits) == 2  # The initial commit and the push.
    assert hub.repos["ada/bar"].files["model.safetensors"] in hub.lfs.values()

    assert options in cli("pull ada/bar").stdout
    original = zoo.load(run.path)
    assert original.policy.preprocessor.normalizers["obs"].mean.min() > 1900
    observations = np.random.default_rng(0).uniform(1980, 2020, (5, 20, 3))
    expected = [original.act(each) for each in observations]
    assert np.ptp(expected) > 0
    for copy in map(zoo.load, ["bar", "hf://ada/bar"]):
        np.testing.assert_array_equal([copy.act(each) for each in observations], expected)
    with av.open("bar/replay.mp4") as video:
        assert video.streams.video[0].codec_context.name == "h264"

    paths = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    process = spawn(f"enjoy hf://ada/bar {options}", HF_HUB_CACHE=str(tmp_path / "empty"), PYTHONPATH=paths)
    assert process.communicate()[0] == cli(f"enjoy {run.path} {options}").stdout != ""


def test_push_creates_private_repository_and_keeps_existing_visibility(cli, hub, run):
    assert "(private)" in cli(f"push {run} first").stdout
    assert "stays private" in cli(f"push {run} ada/first --public").stderr
    assert not zoo.push(run, "hf://ada/second", public=True).is_private
    assert "(private)" not in cli(f"push {run} ada/second").stdout
    assert {name: repo.private for name, repo in hub.repos.items()} == {"ada/first": True, "ada/second": False}
    assert b"zoo enjoy hf://ada/first\n" in hub.repos["ada/first"].files["README.md"]


def test_push_omits_private_values(hub, tmp_path):
    arguments = {"api_key": "hunter2", "data": "/home/grace/maps", "note": "sk-abcdef123456", "scale": 2}
    run = train_tiny("td3", "Account-v0", env_kwargs=arguments)
    config = json.loads((run.path / "agent/config.json").read_text())
    config["environment"]["kwargs"]["password"] = "swordfish"
    (run.path / "agent/config.json").write_text(json.dumps(config))
    (run.path / "agent/notes.txt").write_text("hunter2")
    zoo.push(run.path.absolute(), "ada/account", env_kwargs=arguments)
    zoo.push(train_layers(label="/home/grace/demos", max_episode_steps=1).path, "ada/layers")

    assert set(hub.repos["ada/account"].files) == {".gitattributes", *ALL_FILES} - {"replay.mp4"}
    uploaded = b"".join(content for repo in hub.repos.values() for content in repo.files.values())
    for private in ("hunter2", "grace", "sk-abcdef", "swordfish", WRITE_TOKEN, str(tmp_path), "runs/"):
        assert private.encode() not in uploaded
    assert b"--env-kwarg api_key=... " in uploaded
    assert b"--set label=..." in uploaded
    assert zoo.load("hf://ada/account").config.environment.kwargs == {"scale": 2}


def test_dry_run_lists_files_without_requests(cli, hub, run, files, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    listing = cli(f"push {run} ada/bar --dry-run").stdout.splitlines()
    assert {line.split()[0] for line in listing[1:-1]} == ALL_FILES
    assert hub.requests == []
    assert read_files(run / "agent") == files


@pytest.mark.parametrize(
    ("options", "reason"), [({"env_kwargs": {"drawing": "raises"}}, "rendering failed"), ({"env": Bar}, None)]
)
def test_push_replaces_replay_only_if_recording_succeeds(hub, run, caplog, options, reason):
    hub.publish("ada/bar", {"replay.mp4": b"old", "LICENSE": b"kept"})
    zoo.push(run, "ada/bar", **options)
    remote_files = hub.repos["ada/bar"].files
    assert remote_files["LICENSE"] == b"kept"
    assert (
        (reason in caplog.text and remote_files["replay.mp4"] == b"old")
        if reason
        else b"ftyp" in remote_files["replay.mp4"]
    )


def test_push_keeps_user_notes_and_replay(hub, files):
    hub.publish("ada/source", files)
    directory = zoo.pull("ada/source")
    with (directory / "README.md").open("a") as card:
        card.write("\n## Licence\nMIT\n")
    (directory / "replay.mp4").write_bytes(b"user replay")
    zoo.push(directory, "ada/copy")
    remote_files = hub.repos["ada/copy"].files
    assert remote_files["README.md"].endswith(b"-->\n\n## Licence\nMIT\n")
    assert remote_files["README.md"].count(b"# td3 on") == 1
    assert remote_files["replay.mp4"] == b"user replay"


@pytest.mark.parametrize(
    ("token", "repo", "expected"),
    [
        ("", "ada/bar", "hf auth login"),
        ("hf_expired", "ada/bar", "didn't accept your token"),
        (READ_TOKEN, "ada/bar", "lacks the right"),
        (WRITE_TOKEN, "someone/bar", "lacks the right"),
        (WRITE_TOKEN, "ada/b--r", "not a model repository"),
        (WRITE_TOKEN, "ada/bar@dev", "main branch"),
    ],
)
def test_push_rejects_invalid_token_or_repository(cli, hub, run, monkeypatch, token, repo, expected):
    monkeypatch.setenv("HF_TOKEN", token)
    assert expected in run_failing_command(cli, f"push {run} {repo}")
    assert not hub.repos


def test_failed_upload_deletes_only_new_repository(cli, hub, run):
    hub.repos["ada/old"] = Repository(private=True)
    hub.failing["/storage/"] = 400
    for name in ("old", "new"):
        assert "400" in run_failing_command(cli, f"push {run} {name}")
    assert {name: list(repo.files) for name, repo in hub.repos.items()} == {"ada/old": [".gitattributes"]}


def test_interrupted_first_push_deletes_repository(hub, run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        zoo.push(run, "ada/bar")
    assert not hub.repos


def test_failed_push_keeps_nonempty_new_repository(cli, hub, run, monkeypatch):
    def commit_concurrently(handler, name):
        hub.publish(name, {"other.txt": b"kept"})
        raise HttpError(412, "A commit has happened since")

    monkeypatch.setattr(Handler, "commit", commit_concurrently)
    assert "412" in run_failing_command(cli, f"push {run} ada/bar")
    assert hub.repos["ada/bar"].files == {"other.txt": b"kept"}


@pytest.mark.parametrize("failing_path", ["/tree/", "/delete"])
def test_failed_repository_cleanup_warns(cli, hub, run, failing_path):
    hub.failing |= {"/storage/": 400, failing_path: 400}
    assert "ada/bar may be left empty" in cli(f"push {run} ada/bar", status=1).stderr
    assert list(hub.repos["ada/bar"].files) == [".gitattributes"]


def test_push_to_existing_repository_needs_no_create_permission(hub, run):
    hub.repos["ada/bar"] = Repository(private=True)
    hub.failing["/create"] = 403
    zoo.push(run, "ada/bar")
    assert set(hub.repos["ada/bar"].files) == {".gitattributes", *ALL_FILES}


def test_load_and_pull_resolve_revisions_and_urls(cli, hub, run, files):
    hub.publish("ada/bar", files | {"replay.mp4": b"video", "extra.py": b"raise SystemExit"})
    first = hub.repos["ada/bar"].head
    hub.publish("ada/bar", replace_config(files, seed=7))
    assert zoo.load(f"hf://ada/bar@{first}").config.seed == 0
    assert zoo.load(f"{hub.url}/ada/bar/tree/{first}").config.seed == 0
    assert zoo.load(f"{hub.url}/ada/bar").config.seed == 7
    assert f"hf://ada/bar@{first} at commit {first[:8]}" in cli(f"info hf://ada/bar@{first}").stderr

    cli(f"pull ada/bar --revision {first} -o deep/copy")
    assert read_files("deep/copy") == files | {"replay.mp4": b"video"}
    cli("pull hf://ada/bar -o deep/copy")
    assert read_files("deep/copy") == replace_config(files, seed=7)
    assert not any(path.is_symlink() for path in Path("deep/copy").iterdir())
    np.testing.assert_array_equal(compute_actions(zoo.load("deep/copy")), compute_actions(zoo.load(run)))


def test_failed_pull_reports_cause_and_keeps_output(cli, hub, files, monkeypatch):
    unknown_algorithm = {"name": "dreamer", "distribution": "zoo-dreamer", "version": "1.0"}
    hub.publish("ada/good", files)
    hub.publish("ada/secret", files, private=True)
    hub.publish("ada/gated", replace_config(files, seed=1), gated=True)
    hub.publish("ada/bare", {"README.md": b"Hello"})
    hub.publish("ada/llm", {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b"huge"})
    hub.publish("ada/future", replace_config(files, format_version=99))
    hub.publish("ada/plugin", replace_config(files, algorithm=unknown_algorithm))
    hub.publish("ada/damaged", files | {"model.safetensors": files["model.safetensors"][:-9]})
    hub.publish("ada/half", {"config.json": files["config.json"]})
    hub.failing["ada/down"] = 500
    zoo.pull("ada/good", "existing")
    monkeypatch.delenv("HF_TOKEN")
    for name, expected in {
        "ada/missing": "There is no repository ada/missing",
        "ada/secret": "it is private: run `hf auth login`",
        "ada/gated": "is gated",
        "ada/good@v9": "has no revision 'v9'",
        "ada/bare": "not a zoo agent: it has no config.json",
        "ada/llm": "belongs to another library",
        "ada/future": "hf://ada/future/config.json has format 99",
        "ada/plugin": "It came from 'zoo-dreamer'",
        "ada/damaged": "hf://ada/damaged/model.safetensors is damaged",
        "ada/half": "no model.safetensors",
        "ada/down": "The Hub answered 500",
        "good": "Write user/name",
        "hf://datasets/ada/good": "not a model repository",
    }.items():
        assert expected in run_failing_command(cli, f"pull {name} -o existing")
        assert read_files("existing") == files
    assert not any("ada/llm" in request and "safetensors" in request for request in hub.requests)


def test_pull_hint_escapes_leading_dash(cli, hub, files):
    hub.publish("ada/bar", files)
    assert "zoo enjoy ./-bar\n" in cli("pull ada/bar --out=-bar").stdout


def test_pull_refuses_non_agent_directory(cli, hub, files):
    hub.publish("ada/bar", files)
    Path("README.md").write_text("My project")
    assert "not an agent's directory" in run_failing_command(cli, "pull ada/bar -o .")
    assert Path("README.md").read_text() == "My project"


def test_missing_local_path_is_not_downloaded(cli, hub, files):
    hub.publish("ada/bar", files)
    assert "For the Hub, write hf://ada/bar" in run_failing_command(cli, "eval ada/bar")
    assert hub.requests == []


def test_offline_mode_uses_cache(cli, hub, run, files, monkeypatch):
    hub.publish("ada/bar", files)
    hub.publish("ada/other", files)
    zoo.load("hf://ada/bar")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert read_files(zoo.pull("ada/bar")) == files
    assert "not in the cache, and HF_HUB_OFFLINE is set" in run_failing_command(cli, "pull ada/other")
    assert "HF_HUB_OFFLINE" in run_failing_command(cli, f"push {run} ada/bar")
    assert hub.requests == []


@pytest.mark.slow
def test_unreachable_endpoint_gives_one_line_error(spawn, run):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        for line in ("info hf://ada/bar", f"push {run} ada/bar"):
            process = spawn(line, HF_ENDPOINT=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
            message = process.communicate()[1]
            assert process.returncode == 1
            assert "can't be reached" in message.splitlines()[-1]
            assert "Traceback" not in message
