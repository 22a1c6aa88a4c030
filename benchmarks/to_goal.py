"""Times `zoo train sac ENV --steps 500k --goal G` with no preset, beside 300,000 steps of SBX's default SAC."""

import json
import math
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import click
from jobs import GOALS
from matplotlib.figure import Figure
from renamed_tasks import PREFIX, REWARD_SCALE
from whole_runs import BENCHMARKS_DIRECTORY, run_command, time_training

from zoo.storage.metrics import EVAL_RETURN, SECONDS, read_metrics
from zoo.storage.run_directory import RunDirectory

FIRST_SEED, STEPS, PEER_STEPS = 100, 500_000, 300_000

Result = dict[str, Any]


@click.command(help=__doc__)
@click.argument("envs", nargs=-1, type=click.Choice(list(GOALS)))
@click.option("--peers", default=sys.executable, help="The Python that has sbx-rl.")
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--jobs", "job_count", default=1, show_default=True, help="Concurrent runs of zoo. SBX runs alone.")
@click.option("--renamed", is_flag=True, help="Train under another id, with rescaled rewards.")
@click.option("--plot", type=click.Path(path_type=Path), help="The path for a plot of return against wall time.")
def main(envs: Sequence[str], peers: str, seed_count: int, job_count: int, renamed: bool, plot: Path | None) -> None:
    envs = envs or list(GOALS)
    earlier_rates = {env: measure_peer_rate(env, peers) for env in envs}
    with ThreadPoolExecutor(job_count) as pool:
        jobs = product(range(FIRST_SEED, FIRST_SEED + seed_count), envs)
        results = list(pool.map(lambda job: time_to_goal(job[0], job[1], renamed), jobs))
    peer_seconds, ratios = {}, []
    for env in envs:
        rates = earlier_rates[env], measure_peer_rate(env, peers)
        peer_seconds[env] = PEER_STEPS / max(rates)
        seconds = median(
            each["seconds"] if each["reached_goal"] else math.inf for each in results if each["env"] == env
        )
        ratios.append(peer_seconds[env] / seconds)
        peer_summary = f"SBX {peer_seconds[env]:5.0f} s, at the faster of {[round(rate) for rate in rates]} steps/s"
        click.echo(f"{env:16}zoo {seconds:5.0f} s  {peer_summary}  {ratios[-1]:5.1f}x")
    click.echo(f"Geometric mean: {geometric_mean(ratios) if all(ratios) else 0:.1f}x")
    if plot:
        draw_results(plot, results, peer_seconds)


def measure_peer_rate(env: str, peers: str) -> float:
    with TemporaryDirectory() as directory:
        command = [peers, BENCHMARKS_DIRECTORY / "peer_runs.py", "rate", "sbx", "sac", env, FIRST_SEED, directory]
        return float(run_command(command, directory, OMP_NUM_THREADS="1").split()[-1])


def time_to_goal(seed: int, env: str, is_renamed: bool) -> Result:
    scale, name = (REWARD_SCALE, f"renamed_tasks:{PREFIX}{env}") if is_renamed else (1, env)
    arguments = ["sac", name, "--steps", STEPS, "--goal", GOALS[env] * scale, "--seed", seed]
    with TemporaryDirectory() as directory:
        start_time = time.time()
        seconds = time_training(arguments, directory, "run", None, PYTHONPATH=str(BENCHMARKS_DIRECTORY))
        run = RunDirectory(Path(directory, "run"))
        record, rows = run.read_record(), read_metrics(run.metrics)
        startup_seconds = run.metrics.stat().st_mtime - rows[-1][SECONDS] - start_time
    assert record.score is not None
    curve = [(row[SECONDS] + startup_seconds, row[EVAL_RETURN] / scale) for row in rows if EVAL_RETURN in row]
    result = {"env": env, "seed": seed, "seconds": round(seconds, 1), "reached_goal": record.reached_goal}
    result |= {"step": record.step, "score": round(record.score.mean_return / scale), "curve": curve}
    click.echo(json.dumps(result), err=True)
    return result


def draw_results(path: Path, results: Sequence[Result], peer_seconds: dict[str, float]) -> None:
    figure = Figure(figsize=(2.6 * len(peer_seconds), 3), dpi=90, layout="constrained")
    for index, (env, seconds) in enumerate(peer_seconds.items(), 1):
        axes = figure.add_subplot(1, len(peer_seconds), index, title=env, xlabel="seconds", xscale="log")
        for result in (each for each in results if each["env"] == env):
            (line,) = axes.plot(*zip(*result["curve"], strict=True), color="#e6550d", linewidth=1)
            (end,) = axes.plot(result["seconds"], result["score"], "o", color="#e6550d")
        (peer,) = axes.plot(seconds, GOALS[env], "s", color="#3182bd")
        axes.axhline(GOALS[env], color="gray", linestyle=":", linewidth=1)
        axes.set(xticks=[10, 100, 1000], xticklabels=["10", "100", "1,000"], ylabel="return" if index == 1 else "")
        axes.spines[["top", "right"]].set_visible(False)
    labels = ["zoo's evaluations", "zoo's final agent, at exit", "SAC's published score, at SBX's time for its steps"]
    figure.legend([line, end, peer], labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    main()
