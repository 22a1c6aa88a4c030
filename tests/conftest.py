import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fake_ray import use_fake_ray
from hub_fixtures import fresh_registry, hub, hub_server  # noqa: F401
from plugin_fixtures import in_new_venv, install, rediscover  # noqa: F401
from ray_isolation import sandbox  # noqa: F401
from zoo.cli import main

HELPERS = Path(__file__).with_name("helpers")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any test module imports onnxruntime, whatever the shell has set.


@pytest.fixture(scope="session", autouse=True)
def set_shared_environment(tmp_path_factory):
    """One compile cache for all test processes, apart from the user's. ZOO_CACHE names a persistent one."""
    root = tmp_path_factory.getbasetemp()
    os.environ.setdefault("ZOO_CACHE", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HELPERS), os.environ.get("PYTHONPATH")]))
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    """Only a power cut could tell, and syncing takes half of a tiny run's time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def ray():
    with use_fake_ray() as fake:
        yield fake


@pytest.fixture
def cli():
    """Runs a command line in this process, checks its exit status and returns click's result."""

    def run(line, status=0):
        logger = logging.getLogger("zoo")
        before = logger.handlers, logger.propagate, logger.level
        try:
            result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        finally:
            logger.handlers, logger.propagate = before[:2]
            logger.setLevel(before[2])
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def spawn():
    """Starts a command line as a process in a group of its own, with text pipes. It is killed afterwards."""
    started = []

    def start(line, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", "zoo", *shlex.split(line)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
