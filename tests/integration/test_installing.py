import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def make_git_copy(directory):
    for name in ("zoo", "plugins", "hub_cards"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--message", "A copy"]):
        run_command("git", *identity, *arguments, cwd=directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_and_plays(source, tmp_path):
    """The new environment shares this one's libraries, but not its link to the checkout."""
    copy, python = make_git_copy(tmp_path / "copy"), tmp_path / "venv/bin/python"
    run_command(sys.executable, "-m", "venv", "--without-pip", "venv")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    libraries = [path for path in sys.path if path.endswith("site-packages")] or [sysconfig.get_path("purelib")]
    (site / "shared.pth").write_text("\n".join(libraries))
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    if source == "wheel":
        run_command(python, "-m", "pip", "wheel", *offline, copy)
    run_command(
        python,
        "-m",
        "pip",
        "install",
        *offline,
        "--ignore-installed",
        *(tmp_path.glob("*.whl") if source == "wheel" else [f"git+{copy.as_uri()}"]),
    )
    shutil.rmtree(copy)

    assert run_command(python, "-c", "import zoo, zoo_td3; print(zoo.__file__, zoo_td3.__file__)").count(str(site)) == 2
    assert not list(site.glob("*tqc*"))
    zoo = python.with_name("zoo")
    assert "Episode 1: return" in run_command(zoo, "enjoy", "td3", "Pendulum-v1", "--episodes", "1")
    assert "zoo enjoy run" in run_command(zoo, "train", "td3", "Pendulum-v1", "--steps", "600", "--out", "run")
    assert "Episode 1: return" in run_command(zoo, "enjoy", "run", "--episodes", "1")
