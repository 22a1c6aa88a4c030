"""An `OSError` in user code keeps its traceback. Any other is printed in one line."""

import errno
import os
from functools import partial

import gymnasium as gym
import pytest

import zoo
from support import train_tiny
from toy_envs import Constant

TRAIN = "train ppo Failing-v0 --steps 10 --set eval_every=0 --engine eager --out run"


class FailingEnv(Constant):
    """Opens a missing file in the method that `failing_method` names."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, failing_method=None, render_mode=None):
        super().__init__()
        self.failing_method, self.render_mode = failing_method, render_mode
        self.fail_in("__init__")

    def fail_in(self, method):
        if method == self.failing_method:
            os.open("missing.csv", os.O_RDONLY)

    def reset(self, **options):
        self.fail_in("reset")
        return super().reset(**options)

    def step(self, action):
        self.fail_in("step")
        return super().step(action)

    def render(self):
        self.fail_in("render")


@pytest.fixture(autouse=True)
def register_env(monkeypatch):
    monkeypatch.setitem(gym.registry, "Failing-v0", gym.envs.registration.EnvSpec("Failing-v0", FailingEnv))


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_environment_error_propagates_from_train_and_eval(cli, method):
    agent_path = train_tiny("ppo", "Failing-v0", steps=10).path
    for command in (TRAIN, f"eval {agent_path}"):
        with pytest.raises(FileNotFoundError, match=r"missing\.csv") as caught:
            cli(f"{command} --env-kwarg failing_method={method}")
        assert caught.traceback[-1].name == "fail_in"


def test_render_error_propagates_from_enjoy(cli):
    cli(TRAIN)
    with pytest.raises(FileNotFoundError):
        cli("enjoy run --video clip.gif --env-kwarg failing_method=render")


def test_callback_error_propagates_from_train(cli, monkeypatch):
    class FailingCallback(zoo.Callback):
        def on_episode(self, run, episode):
            os.open("missing.csv", os.O_RDONLY)

    monkeypatch.setattr(zoo, "train", partial(zoo.train, callbacks=[FailingCallback()]))
    with pytest.raises(FileNotFoundError):
        cli(TRAIN.replace("--steps 10", "--steps 100"))


def test_python_caller_gets_original_error_type():
    with pytest.raises(FileNotFoundError):
        zoo.train("ppo", partial(FailingEnv, "step"), steps=10, progress=False)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.ENOENT])
def test_write_error_is_one_line(cli, monkeypatch, code):
    def raise_error(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", raise_error)
    stderr = cli(TRAIN, status=1).stderr
    assert os.strerror(code) in stderr.splitlines()[-1] and "Traceback" not in stderr
