"""One tool's run as a complete process with a cold cache: its time, its agent's score and its learning curve."""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np

from zoo.storage.metrics import SECONDS, STEP, read_metrics
from zoo.storage.run_directory import RunDirectory
from zoo.training.run_config import RunConfig

BENCHMARKS_DIRECTORY = Path(__file__).parent.absolute()
BASELINE = "baseline"  # The tool name of another checkout of zoo.
PEER_RUNS = {
    "rl-zoo3": ["preset", "sb3"],
    "rl-zoo3-sbx": ["preset", "sbx"],
    "sbx-our-settings": ["settings", "sbx"],
}


class RunResult(NamedTuple):
    seconds: float
    score: float
    episodes: list[tuple[float, float]]
    """When each training episode ended, in seconds from the start of the process, and its return."""


def run_command(command: Sequence[object], directory: str, **environment: str) -> str:
    process = subprocess.run(
        [*map(str, command)], cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    if process.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{process.stderr}")
    return process.stdout


def select_checkout(checkout: Path | None) -> dict[str, str]:
    """Return the environment variables with which Python imports zoo from `checkout`, or none for the installed zoo."""
    return {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "plugins")])} if checkout else {}


def time_training(
    arguments: Sequence[object], directory: str, out: str, checkout: Path | None, **variables: str
) -> float:
    """Time `zoo train` as a complete process. `directory` holds the run, and every cache of zoo and torch."""
    command, start_time = [sys.executable, "-m", "zoo", "train", *arguments, "--out", out], time.time()
    caches = dict.fromkeys(["ZOO_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], directory)
    run_command(command, directory, **caches, **select_checkout(checkout), **variables)
    return time.time() - start_time


def time_cold_and_warm(arguments: Sequence[object], checkout: Path | None) -> tuple[float, float]:
    """Return the seconds of a run with an empty cache, and of the same run again. Their weights must be identical."""
    with TemporaryDirectory() as directory:
        cold, warm = (time_training(arguments, directory, out, checkout) for out in ("cold", "warm"))
        cold_weights, warm_weights = (
            {path.name: path.read_bytes() for path in RunDirectory(Path(directory, out)).agent.glob("*.safetensors")}
            for out in ("cold", "warm")
        )
    if not cold_weights or cold_weights != warm_weights:
        raise click.ClickException(f"zoo train {' '.join(map(str, arguments))}: the cache changed the weights.")
    return cold, warm


def time_run(tool: str, algorithm: str, env: str, seed: int, peers: str, baseline: Path | None = None) -> RunResult:
    settings = RunConfig.from_arguments(algorithm, env).merge_settings()
    with TemporaryDirectory() as directory:
        start_time = time.time()
        if tool in ("zoo", BASELINE):
            arguments = [algorithm, env, "--steps", settings.steps, "--seed", seed]
            seconds = time_training(arguments, directory, "run", baseline if tool == BASELINE else None)
            run = RunDirectory(Path(directory, "run"))
            score = run.read_record().score
            assert score is not None
            return RunResult(seconds, score.mean_return, _read_zoo_episodes(run, start_time))
        mode, library = PEER_RUNS[tool]
        script, job = [peers, BENCHMARKS_DIRECTORY / "peer_runs.py"], [library, algorithm, env, seed, directory]
        # This limits torch, for which one thread is best here. JAX still uses every core.
        run_command([*script, mode, *job, settings.model_dump_json()], directory, OMP_NUM_THREADS="1")
        seconds = time.time() - start_time
        mean_return = float(run_command([*script, "score", *job], directory).split()[-1])
        return RunResult(seconds, mean_return, _read_peer_episodes(Path(directory), start_time))


def _read_zoo_episodes(run: RunDirectory, start_time: float) -> list[tuple[float, float]]:
    rows = read_metrics(run.metrics)
    startup_seconds = run.metrics.stat().st_mtime - rows[-1][SECONDS] - start_time
    steps, _, returns, _ = np.loadtxt(run.episodes, delimiter=",", skiprows=1, ndmin=2).T
    seconds = np.interp(steps, [row[STEP] for row in rows], [row[SECONDS] for row in rows]) + startup_seconds
    return list(zip(seconds.tolist(), returns.tolist(), strict=True))


def _read_peer_episodes(directory: Path, start_time: float) -> list[tuple[float, float]]:
    episodes = []
    for monitor in directory.rglob("*.monitor.csv"):
        header, *lines = monitor.read_text().splitlines()
        offset_seconds = json.loads(header.removeprefix("#"))["t_start"] - start_time
        episodes += [(offset_seconds + float(row["t"]), float(row["r"])) for row in csv.DictReader(lines)]
    return sorted(episodes)
