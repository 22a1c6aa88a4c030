"""Under --json, stdout holds only JSON, whatever the user's code prints."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import pytest

NOISY_MODULE = """
import atexit, ctypes, subprocess, sys
import gymnasium as gym
from toy_envs import Constant

print("noise from import")

class Noisy(Constant):
    def __init__(self, is_native=False):
        super().__init__()
        if is_native:
            ctypes.CDLL(None).puts(b"noise from C")
            subprocess.run([sys.executable, "-c", "print('noise from a worker')"])
            atexit.register(print, "noise from exit")

    def step(self, action):
        print("noise from step")
        return super().step(action)

gym.register("Noisy-v0", Noisy)
"""


@pytest.fixture
def noisy_run(cli):
    Path("noisy.py").write_text(NOISY_MODULE)
    cli("train ppo noisy:Noisy-v0 --steps 10 --set eval_every=0 --engine eager --out run")
    del sys.modules["noisy"], gym.registry["Noisy-v0"]
    yield
    sys.modules.pop("noisy", None), gym.registry.pop("Noisy-v0", None)


@pytest.mark.parametrize("command", ["eval run --episodes 1", "info run", "plugin list"])
def test_python_output_goes_to_stderr(command, noisy_run, cli):
    result = cli(f"{command} --import noisy --json")
    assert json.loads(result.stdout) and "noise from import" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs libc")
def test_native_and_worker_output_goes_to_stderr(noisy_run, spawn):
    stdout, stderr = spawn("eval run --episodes 1 --import noisy --env-kwarg is_native=yes --json").communicate()
    assert json.loads(stdout)["mean_return"] == 5
    assert all(f"noise from {source}" in stderr for source in ("import", "step", "C", "a worker", "exit"))
