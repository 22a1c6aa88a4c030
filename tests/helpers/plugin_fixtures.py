"""Fixtures that install plugins for one test."""

import importlib
import os
import site
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import gymnasium as gym
import pytest

from zoo.registry.plugins import get_registry


@pytest.fixture
def rediscover(monkeypatch, tmp_path):
    """Isolate the test's plugins. The returned function repeats discovery, as a new process would."""
    monkeypatch.setattr(get_registry(), "plugins", list(get_registry().plugins))
    yield lambda: monkeypatch.setattr(get_registry(), "plugins", get_registry.__wrapped__().plugins)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    for env_id in [env_id for env_id in gym.registry if env_id.startswith(("Kit/", "Moon/"))]:
        del gym.registry[env_id]


@pytest.fixture
def install(monkeypatch, tmp_path, rediscover):
    """Return a function that writes the distribution `zoo-NAME` as pip would, from the source of its one module."""
    packages = tmp_path / "site-packages"
    packages.mkdir()
    monkeypatch.syspath_prepend(packages)

    def write_distribution(name, source, version="1.0", entry_point=None):
        (packages / f"zoo_{name}.py").write_text(f"from zoo.plugin import hookimpl\n{textwrap.dedent(source)}")
        info = packages / f"zoo_{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: zoo-{name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[zoo]\n{entry_point or name} = zoo_{name}\n")
        os.utime(packages, ns=(0, len(list(packages.iterdir()))))  # Directory listings are cached by mtime.
        importlib.invalidate_caches()
        rediscover()

    return write_distribution


@pytest.fixture
def in_new_venv(tmp_path):
    """Return a function that runs `python -m ...` in a new venv, with read-only access to this one's packages."""
    directory = tmp_path / "venv"
    venv.create(directory, symlinks=os.name == "posix")
    python = directory / ("bin" if os.name == "posix" else "Scripts") / "python"
    [packages] = directory.rglob("site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    Path(packages, "outer.pth").write_text("".join(lines))

    def run(*arguments, status=0):
        result = subprocess.run([python, "-m", *map(str, arguments)], capture_output=True, text=True, timeout=900)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
