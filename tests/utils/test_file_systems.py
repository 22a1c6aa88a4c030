import errno
import os
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import have_same_weights, train_tiny
from zoo.compiler import inductor
from zoo.experiments.executors import ray_tasks
from zoo.storage.metrics import MetricsFile, read_metrics
from zoo.utils.files import sync_to_disk, write_output, write_text


def raise_errno(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_checkpoint_is_synced_before_rename_and_prune(monkeypatch):
    synced_inodes, renames, rename = set(), [], Path.rename

    def check_rename(source, target):
        if target.name.isdecimal():
            required = [source, *source.rglob("*"), Path("run/metrics.csv"), Path("run/episodes.csv")]
            renames.append(f"publish {target.name}")
        else:
            required = [source.parent]
            renames.append(f"prune {source.name}")
        assert [path for path in required if path.stat().st_ino not in synced_inodes] == []
        synced_inodes.clear()
        return rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "rename", check_rename)
    evaluation = {"eval_every": 20, "eval_episodes": 1, "final_episodes": 1, "max_episode_steps": 5}
    train_tiny("td3", "Pendulum-v1", steps=40, log_every=10, keep_checkpoints=1, out="run", **evaluation)
    assert renames == ["publish 0", "publish 40", "prune 0"]


def test_ray_result_directory_is_synced_before_replacement(monkeypatch):
    for directory in map(Path, ("node", "run")):
        directory.mkdir()
        (directory / "file").write_text(directory.name)
    contents_at_sync = {}
    monkeypatch.setattr(os, "fsync", lambda fd: contents_at_sync.update({os.fstat(fd).st_ino: file.read_text()}))
    file = Path("run/file")
    ray_tasks._replace_directory(Path("run"), ray_tasks._create_archive(Path("node")))
    assert file.read_text() == "node" and contents_at_sync[file.stat().st_ino] == "run"


def test_write_text_syncs_before_replacing(monkeypatch):
    path, observed = Path("file"), []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: observed.append((os.read(descriptor, 9), path.read_text())))
    write_text(path, "new")
    assert observed == [(b"new", "old")] and path.read_text() == "new"


def test_write_output_supports_symlink_and_pipe():
    Path("link").symlink_to("target")
    write_output(Path("link"), b"report")
    assert Path("link").is_symlink() and Path("target").read_bytes() == b"report"
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(Path("pipe"), b"report")
        assert Path("pipe").is_fifo() and reader.read() == b"report"


@pytest.mark.parametrize(("function", "code"), [("chmod", errno.EPERM), ("fsync", errno.EINVAL)])
def test_training_completes_without_chmod_or_fsync(function, code, monkeypatch):
    monkeypatch.setattr(os, function, raise_errno(code))
    run = train_tiny("td3", "Pendulum-v1", steps=20)
    assert (run.path / "checkpoints/20/checksums.json").is_file() and (run.path / "agent/config.json").is_file()


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_sync_raises_real_write_errors(code, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_errno(code))
    with pytest.raises(OSError, match=os.strerror(code)):
        sync_to_disk(Path())


def test_unloadable_compiled_library_falls_back_to_eager(monkeypatch, tmp_path, caplog):
    def refuse_to_load(*_):
        raise OSError(f"/tmp/a/{inductor.LIBRARY_NAME}: failed to map segment from shared object")

    def write_package(path):
        with zipfile.ZipFile(path, "w") as package:
            package.writestr(inductor.WRAPPER_NAME, "")
            package.writestr(inductor.LIBRARY_NAME, "")

    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inductor, "has_compiler", lambda: True)
    monkeypatch.setattr(inductor, "generate_code", lambda graph, example: write_package)
    monkeypatch.setattr("zoo.compiler.cpu_graphs.ctypes", SimpleNamespace(CDLL=refuse_to_load))
    run = train_tiny("td3", "Pendulum-v1", steps=60, engine="compiled")
    assert "Running eagerly" in caplog.text and "(failed to map segment from shared object)" in caplog.text
    assert have_same_weights(run, train_tiny("td3", "Pendulum-v1", steps=60))


def test_compile_cache_key_depends_on_c_and_cpp_runtimes(monkeypatch, tmp_path):
    monkeypatch.setattr(inductor, "PROCESS_DIRECTORY", tmp_path)

    def describe_target(address, cpp_version, c_version):
        (tmp_path / "maps").write_text(f"{address} r-xp 0 fe:00 1  /usr/lib/libstdc++.so.{cpp_version}\n")
        monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", c_version))
        return inductor.describe_target()

    original = describe_target("10-20", "6.0.30", "2.36")
    assert describe_target("30-40", "6.0.30", "2.36") == original
    assert describe_target("10-20", "6.0.33", "2.36") != original
    assert describe_target("10-20", "6.0.30", "2.39") != original


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1c", "\n", '",'])
def test_read_metrics_returns_column_names_with_line_separators(separator):
    rows = [{"step": step, "seconds": 1, f"info/a{separator}b": 2} for step in (1, 2)]
    MetricsFile(Path("metrics.csv"), rows[:1]).append(rows[1])
    assert read_metrics(Path("metrics.csv")) == rows
