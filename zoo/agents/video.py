"""Recording an environment's frames as H.264 MP4 or as GIF, with no display."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zoo.envs.config import Env, EnvConfig
from zoo.envs.spaces import Array
from zoo.utils.errors import ZooError, runs_user_code
from zoo.utils.files import write_atomically

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_FRAME_RATE = 30
# Browsers slow down a GIF with a higher frame rate. Above it, steps are skipped to preserve the duration.
MAX_FRAME_RATE = 50
OPENGL_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
"""


class NoFrameError(ZooError):
    """The environment cannot render an RGB frame."""


def get_frame_rate(env: Env) -> float:
    return float(env.metadata.get("render_fps") or DEFAULT_FRAME_RATE)


@runs_user_code
def render_frame(env: Env) -> Array:
    """Return the current frame as a uint8 array of shape `[height, width, 3]`."""
    rendered = env.render()
    frame = np.asarray(rendered)
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype.kind not in "iu":
        actual = f"{frame.dtype} {frame.shape}" if frame.ndim else type(rendered).__name__
        raise NoFrameError(f"render() must return a uint8 (height, width, 3) frame, got {actual}.")
    return frame[..., :3].astype(np.uint8)


class _Mp4Writer:
    def __init__(self, path: Path, frame_rate: float) -> None:
        import av

        # With its index at the start, the file plays while it downloads.
        self._file = av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "faststart"})
        exact_rate = Fraction(frame_rate).limit_denominator(1001)
        self._stream = self._file.add_stream("libx264", exact_rate, {"preset": "veryfast"})

    def add_frame(self, frame: Array) -> None:
        import av

        # Players accept only yuv420p, which needs an even height and width.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if not (codec := self._stream.codec_context).is_open:  # Encoding the first frame opens it.
            codec.height, codec.width = frame.shape[:2]
            codec.pix_fmt = "yuv420p"
        self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

    def close(self) -> None:
        with self._file:
            self._file.mux(self._stream.encode())


class _GifWriter:
    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._rate = path, frame_rate
        self._frames: list[Image] = []

    def add_frame(self, frame: Array) -> None:
        from PIL import Image

        self._frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))

    def close(self) -> None:
        # GIF delays are in centiseconds. Rounding the timestamps, not the delays, preserves the total duration.
        starts = np.arange(len(self._frames) + 1) * 100 / self._rate
        milliseconds = 10 * np.diff(starts.round())
        first, *rest = self._frames
        durations = milliseconds.tolist() if rest else milliseconds[0]
        first.save(self._path, "gif", save_all=True, append_images=rest, duration=durations, loop=0)


WRITERS: dict[str, type[_Mp4Writer | _GifWriter]] = {".mp4": _Mp4Writer, ".gif": _GifWriter}


class VideoRecorder:
    """Writes rendered frames to `path`. `seconds` is the duration so far."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.seconds = 0.0
        self._path, self._resources = path, resources
        self._writer: _Mp4Writer | _GifWriter | None = None
        self._step_count = 0

    def capture(self, env: Env) -> None:
        """Add the current frame. Call it after each reset and step."""
        frame_rate = get_frame_rate(env)
        stride = math.ceil(frame_rate / MAX_FRAME_RATE)
        if self._writer is None and _needs_opengl_backend(env):
            _set_default_variable(self._resources, "MUJOCO_GL", _find_opengl_backend())
        if self._step_count % stride == 0:
            frame = render_frame(env)
            if self._writer is None:
                writer = WRITERS[self._path.suffix.lower()](self._path, frame_rate / stride)
                self._writer = self._resources.enter_context(closing(writer))
            self._writer.add_frame(frame)
        self._step_count += 1
        self.seconds = self._step_count / frame_rate


@contextmanager
def open_recorder(path: Path, env_config: EnvConfig) -> Iterator[VideoRecorder]:
    """Yield a recorder. `path` is replaced only by a complete video."""
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise ZooError(f"A video is a file that ends in .mp4 or .gif, and {path} is not.")
    if "rgb_array" not in env_config.get_render_modes():
        raise NoFrameError(f"{env_config.name} has no 'rgb_array' render mode.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path, ExitStack() as resources:
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            _set_default_variable(resources, driver, "dummy")
        yield VideoRecorder(temporary_path, resources)


def _needs_opengl_backend(env: Env) -> bool:
    """Gymnasium's default backend for MuJoCo needs a display, and without one fails too late to try another."""
    return sys.platform == "linux" and "MUJOCO_GL" not in os.environ and hasattr(env.unwrapped, "mujoco_renderer")


@cache
def _find_opengl_backend() -> str:
    """Probe each backend in a subprocess, because PyOpenGL cannot change its backend once loaded."""
    command = [sys.executable, "-P", "-c", OPENGL_PROBE]
    for backend in ("glfw", "egl", "osmesa") if os.environ.get("DISPLAY") else ("egl", "osmesa"):
        if not subprocess.run(command, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode:
            return backend
    raise NoFrameError("With no display, MuJoCo renders through EGL or OSMesa. Install one: apt install libosmesa6.")


def _set_default_variable(resources: ExitStack, name: str, value: str) -> None:
    """Set the environment variable `name`, if it is unset, until `resources` is closed."""
    if name not in os.environ:
        os.environ[name] = value
        resources.callback(os.environ.pop, name, None)
