"""`zoo enjoy` in a real window, on a virtual X display."""

import ctypes
import os
import shutil
import struct
import subprocess
import time
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

import sharing_plugin
from support import train_tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, ["Xvfb", "xdotool"])), reason="Needs Xvfb and xdotool."),
]

PENDULUM_RED = (204, 77, 77)
CLIENT_MESSAGE = 33
TIMEOUT_SECONDS = 120


class ClientMessage(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("serial", ctypes.c_ulong),
        ("send_event", ctypes.c_int),
        ("display", ctypes.c_void_p),
        ("window", ctypes.c_ulong),
        ("message_type", ctypes.c_ulong),
        ("format", ctypes.c_int),
        ("data", ctypes.c_long * 24),
    )


class VirtualScreen:
    def __init__(self, name, directory):
        self.name, self.framebuffer_path = name, directory / "Xvfb_screen0"

    def run_xdotool(self, *arguments):
        command = ["xdotool", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | {"DISPLAY": self.name}, capture_output=True, text=True).stdout

    def find_window(self):
        """Return the id of the newest window. Only one program uses the display."""
        return max(map(int, self.run_xdotool("search", "--onlyvisible", "--class", ".").split()))

    def read_pixels(self):
        """Xvfb keeps the screen in a file, which ends with the pixels as blue, green, red and padding."""
        data = self.framebuffer_path.read_bytes()
        width, height = struct.unpack_from(">II", data, 16)
        return np.frombuffer(data[-4 * width * height :], np.uint8).reshape(-1, 4)[:, 2::-1]

    def click_close(self):
        """Send the event that a window manager sends for a click on the close button."""
        x11 = ctypes.CDLL(find_library("X11"))
        x11.XOpenDisplay.restype, x11.XInternAtom.restype = ctypes.c_void_p, ctypes.c_ulong
        display = ctypes.c_void_p(x11.XOpenDisplay(self.name.encode()))
        protocols, delete = (x11.XInternAtom(display, name, 0) for name in (b"WM_PROTOCOLS", b"WM_DELETE_WINDOW"))
        window = self.find_window()
        event = ClientMessage(CLIENT_MESSAGE, window=window, message_type=protocols, format=32, data=(delete,))
        x11.XSendEvent(display, ctypes.c_ulong(event.window), 0, ctypes.c_long(0), ctypes.byref(event))
        x11.XCloseDisplay(display)

    def press_escape(self):
        self.run_xdotool("windowfocus", "--sync", self.find_window(), "key", "Escape")


@pytest.fixture
def screen(tmp_path):
    options = ["-displayfd", "1", "-screen", "0", "800x600x24", "-fbdir", tmp_path, "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(["Xvfb", *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        yield VirtualScreen(f":{server.stdout.readline().strip()}", tmp_path)
        server.terminate()


def wait_for_motion(process, read_frame):
    """Wait until `read_frame()` has returned several distinct, non-blank frames."""
    distinct_frames, deadline = set(), time.monotonic() + TIMEOUT_SECONDS
    while len(distinct_frames) < 4:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        if (frame := read_frame()).any():
            distinct_frames.add(frame.tobytes())
        time.sleep(0.1)


def assert_clean_exit(process):
    stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr
    assert "Warning" not in stderr
    return stderr


@pytest.mark.parametrize("close", [VirtualScreen.click_close, VirtualScreen.press_escape])
def test_bundled_agent_plays_until_window_closes(spawn, screen, close):
    process = spawn("enjoy td3 Pendulum-v1 --episodes 1000", DISPLAY=screen.name, HF_HUB_OFFLINE="1")
    wait_for_motion(process, lambda: (screen.read_pixels() == PENDULUM_RED).all(1))
    close(screen)
    assert "Using the bundled agent td3-Pendulum-v1" in assert_clean_exit(process)


def test_rgb_array_env_is_displayed_in_window(spawn, screen):
    run = train_tiny("td3", "Art/Bar-v0")
    paths = os.pathsep.join([str(Path(sharing_plugin.__file__).parent), os.environ["PYTHONPATH"]])
    process = spawn(f"enjoy {run.path} --import sharing_plugin --episodes 1000", DISPLAY=screen.name, PYTHONPATH=paths)
    wait_for_motion(process, lambda: (screen.read_pixels() == PENDULUM_RED).all(1))
    screen.click_close()
    assert_clean_exit(process)


@pytest.mark.parametrize("close", [VirtualScreen.click_close, VirtualScreen.press_escape])
def test_mujoco_window_closes_cleanly(spawn, screen, close, monkeypatch):
    pytest.importorskip("mujoco")
    if not find_library("GLX_mesa"):
        pytest.skip("MuJoCo's window needs Mesa's GLX.")
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    run = train_tiny("ppo", "InvertedPendulum-v5")
    process = spawn(f"enjoy {run.path} --episodes 10000", DISPLAY=screen.name)
    wait_for_motion(process, screen.read_pixels)
    close(screen)
    assert_clean_exit(process)
