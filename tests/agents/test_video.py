import os
import sys
from ctypes.util import find_library
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import sharing_plugin  # noqa: F401
import zoo
from support import train_tiny

RED = (204, 77, 77)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny("td3", "Art/Bar-v0", out=tmp_path_factory.mktemp("bar") / "run").path


def read_mp4(path):
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(stream)], stream.average_rate


def measure_bar_widths(frames):
    return [round((np.abs(np.asarray(frame, int)[30] - RED).max(1) < 30).sum(), -1) for frame in frames]


def test_mp4_contains_every_step(cli, run):
    original_environ = dict(os.environ)
    result = cli(f"enjoy {run} --video new/clip.MP4 --episodes 2")
    frames, rate = read_mp4("new/clip.MP4")
    assert (measure_bar_widths(frames), rate, frames[0].shape) == ([*range(10, 90, 10)] * 2, 10, (62, 82, 3))
    assert result.stdout == cli(f"enjoy {run} --episodes 2").stdout
    assert "Wrote new/clip.MP4 (1.6 s)" in result.stderr
    assert dict(os.environ) == original_environ


def test_gif_loops_and_preserves_duration(run):
    (episode,) = zoo.enjoy(run, video="clip.gif", env_kwargs={"fps": 30, "length": 29})
    with Image.open("clip.gif") as gif:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    assert (episode.length, frames[0].info["loop"]) == (29, 0)
    assert measure_bar_widths(frames)[:8] == [*range(10, 90, 10)]
    assert sum(frame.info["duration"] for frame in frames) == 1000


def test_high_frame_rate_skips_steps(run):
    zoo.enjoy(run, video="clip.mp4", env_kwargs={"fps": 100})
    frames, rate = read_mp4("clip.mp4")
    assert (measure_bar_widths(frames), rate) == ([10, 30, 50, 70], 50)


def test_enjoy_without_display_suggests_video(cli, run):
    if sys.platform != "linux":
        pytest.skip("Other systems always have a display.")
    result = cli(f"enjoy {run}")
    assert result.stdout.count("return") == 3
    assert "--video FILE.mp4" in result.stderr


def test_enjoy_without_frames_writes_no_video(cli, run):
    for line in (f"{train_tiny('td3', 'Reach-v0').path}", f"{run} --env-kwarg drawing=nothing"):
        result = cli(f"enjoy {line} --video clip.mp4")
        assert result.stdout.count("return") == 1
        assert "No video is written" in result.stderr
    assert not list(Path().glob("*clip*"))


def test_render_error_preserves_existing_video(cli, run):
    Path("clip.mp4").write_text("old")
    with pytest.raises(RuntimeError, match="rendering failed"):
        zoo.enjoy(run, video="clip.mp4", env_kwargs={"drawing": "raises"})
    assert [path.read_text() for path in Path().glob("*clip*")] == ["old"]
    assert "ends in .mp4 or .gif" in cli(f"enjoy {run} --video clip.avi", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("env", ["FrozenLake-v1", "InvertedPendulum-v5"])
def test_builtin_envs_record_headless_without_warnings(spawn, monkeypatch, env):
    if env == "InvertedPendulum-v5":
        pytest.importorskip("mujoco")
        if not find_library("OSMesa"):
            pytest.skip("MuJoCo needs OSMesa or EGL to render.")
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    run = train_tiny("ppo", env)
    process = spawn(f"enjoy {run.path} --video clip.mp4 --max-episode-steps 5")
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert [line.split()[0] for line in stderr.splitlines()] == ["Using", "Wrote"]
    frames, _ = read_mp4("clip.mp4")
    assert len(frames) > 1
    assert frames[0].std() > 10
