"""Times zoo beside rl-zoo3, SB3 and SBX. The tools' runs are interleaved, and each figure is a median."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
from curves import draw_curves
from jobs import COLD_COMPILE, EQUAL_WORK, SCALING, THROUGHPUT_JOBS, TO_TRAINED, ZOO_VARIANTS
from whole_runs import BASELINE, BENCHMARKS_DIRECTORY, RunResult, select_checkout, time_cold_and_warm, time_run

from zoo.utils.resources import count_usable_cores

FIRST_SEED = 100


class ToolConfig(NamedTuple):
    """One process of throughput.py."""

    tool: str
    job: str
    threads: str = "auto"
    uses_subprocesses: bool = False
    checkout: Path | None = None

    @property
    def label(self) -> str:
        return BASELINE if self.checkout else self.tool


peers_option = click.option("--peers", default=sys.executable, help="The Python that has rl-zoo3 and sbx-rl.")
repeats_option = click.option("--repeats", default=3, show_default=True)
baseline_option = click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of zoo, which is timed as one more tool.",
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("equal-work")
@click.argument("jobs", nargs=-1, type=click.Choice(list(THROUGHPUT_JOBS)))
@click.option("--tools", default="zoo,sbx,sb3", show_default=True, help=f"Also {', '.join(list(ZOO_VARIANTS)[1:])}.")
@peers_option
@baseline_option
@repeats_option
def compare_equal_work(jobs: Sequence[str], tools: str, peers: str, baseline: Path | None, repeats: int) -> None:
    """Steps per second after warm-up. Each peer runs in several configurations, and its fastest counts."""
    for job in jobs or EQUAL_WORK:
        tool_configs = [config for tool in tools.split(",") for config in _list_tool_configs(tool, job)]
        if baseline:
            variant = next((tool for tool in tools.split(",") if tool in ZOO_VARIANTS), "zoo")
            tool_configs.append(ToolConfig(variant, job, checkout=baseline))
        speeds = _measure_interleaved(tool_configs, peers, repeats)
        for label in dict.fromkeys(config.label for config in tool_configs):
            fastest = max((config for config in speeds if config.label == label), key=lambda c: median(speeds[c]))
            _print_speed(fastest, speeds[fastest], median(speeds[tool_configs[0]]) / median(speeds[fastest]))


@main.command("scaling")
@click.option("--tool", type=click.Choice(list(ZOO_VARIANTS)), default="zoo", show_default=True)
@baseline_option
@repeats_option
def compare_scaling(tool: str, baseline: Path | None, repeats: int) -> None:
    """zoo's steps per second as n_envs grows, and their ratio to those with the fewest environments."""
    checkouts = dict.fromkeys([None, baseline])
    tool_configs = [ToolConfig(tool, job, checkout=checkout) for checkout in checkouts for job in SCALING]
    speeds = _measure_interleaved(tool_configs, sys.executable, repeats)
    for config, samples in speeds.items():
        _print_speed(config, samples, median(samples) / median(speeds[tool_configs[0]]))


def _list_tool_configs(tool: str, job_name: str) -> list[ToolConfig]:
    job = THROUGHPUT_JOBS[job_name]
    if tool in ZOO_VARIANTS:
        return [ToolConfig(tool, job_name)]
    if tool not in job.peers:
        return []
    # SubprocVecEnv starts a process for each environment, which only an emulator's slow step amortises.
    subprocess_choices = [False, True] if job.is_atari and job.settings["n_envs"] > 1 else [False]
    thread_counts = dict.fromkeys(["1", str(count_usable_cores())])
    return [ToolConfig(tool, job_name, *choices) for choices in product(thread_counts, subprocess_choices)]


def _print_speed(config: ToolConfig, samples: Sequence[float], ratio: float) -> None:
    click.echo(
        f"{config.job:18}{config.label:11}{config.threads:>4} threads {median(samples):9,.0f} steps/s  {ratio:5.2f}x  "
        f"{[round(sample) for sample in samples]}{'  SubprocVecEnv' if config.uses_subprocesses else ''}"
    )


def _measure_interleaved(tool_configs: Sequence[ToolConfig], peers: str, repeats: int) -> dict[ToolConfig, list[float]]:
    with TemporaryDirectory() as directory, ExitStack() as stack:
        processes = {}
        for config in tool_configs:
            python = sys.executable if config.tool in ZOO_VARIANTS else peers
            command = [python, str(BENCHMARKS_DIRECTORY / "throughput.py"), config.tool, config.job, config.threads]
            command += ["subprocess"] if config.uses_subprocesses else []
            variables = os.environ | select_checkout(config.checkout)
            process = Popen(command, cwd=directory, env=variables, stdin=PIPE, stdout=PIPE, text=True)
            processes[config] = stack.enter_context(process)
            print(file=process.stdin, flush=True)  # All warm up at once.

        def read_speed(process: Popen[str]) -> float:
            return float(process.stdout.readline() if process.stdout else "")

        for process in processes.values():
            read_speed(process)
        speeds = defaultdict(list)
        for _, (tool_config, process) in product(range(repeats), processes.items()):
            print(file=process.stdin, flush=True)
            speeds[tool_config].append(read_speed(process))
    return speeds


@main.command("to-trained")
@click.argument("jobs", nargs=-1, type=click.Choice(list(TO_TRAINED)))
@click.option("--tools", default="zoo,sbx-our-settings,rl-zoo3-sbx", show_default=True, help="rl-zoo3 is one too.")
@click.option("--preset-repeats", default=3, show_default=True, help="Repeats for rl-zoo3, whose runs are long.")
@click.option("--plot", type=click.Path(path_type=Path), help="The path for a plot of return against wall time.")
@peers_option
@baseline_option
@repeats_option
def compare_time_to_trained(
    jobs: Sequence[str],
    tools: str,
    preset_repeats: int,
    plot: Path | None,
    peers: str,
    baseline: Path | None,
    repeats: int,
) -> None:
    """Seconds for a complete process with a cold cache, and its agent's score. Each repeat has its own seed."""
    results: dict[str, dict[str, list[RunResult]]] = {}
    for job in jobs or TO_TRAINED:
        tool_results = results[" ".join(TO_TRAINED[job])] = defaultdict(list)
        for repeat in range(repeats):
            for tool in tools.split(",") + ([BASELINE] if baseline else []):
                if repeat < preset_repeats or not tool.startswith("rl-zoo3"):
                    tool_results[tool].append(
                        time_run(tool, *TO_TRAINED[job], FIRST_SEED + repeat, peers, baseline=baseline)
                    )
        reference = median(outcome.seconds for outcome in next(iter(tool_results.values())))
        for tool, runs in tool_results.items():
            seconds, score = median(repeat.seconds for repeat in runs), median(repeat.score for repeat in runs)
            samples = [(round(repeat.seconds, 1), round(repeat.score, 1)) for repeat in runs]
            click.echo(
                f"{job:11}{tool:18}{seconds:7.1f} s  {seconds / reference:5.2f}x  return {score:7.1f}  {samples}"
            )
    if plot:
        draw_curves(plot, results)


@main.command("cold-compile")
@click.argument("jobs", nargs=-1, type=click.Choice(list(COLD_COMPILE)))
@baseline_option
@repeats_option
def compare_cold_compile(jobs: Sequence[str], baseline: Path | None, repeats: int) -> None:
    """Seconds for a complete compiled run with a cold cache and a warm one. Fails if their weights differ."""
    checkouts = {"zoo": None} | ({BASELINE: baseline} if baseline else {})
    for job in jobs or COLD_COMPILE:
        arguments = f"{COLD_COMPILE[job]} --engine compiled --set eval_every=0".split()
        seconds = defaultdict(list)
        for _, (tool, checkout) in product(range(repeats), checkouts.items()):
            seconds[tool].append(time_cold_and_warm(arguments, checkout))
        for tool, pairs in seconds.items():
            cold, warm = map(median, zip(*pairs, strict=True))
            samples = [tuple(round(value, 1) for value in pair) for pair in pairs]
            click.echo(f"{job:13}{tool:10}cold {cold:5.1f} s  warm {warm:5.1f} s  {cold - warm:+5.1f} s  {samples}")


if __name__ == "__main__":
    main()
