"""Compares zoo's defaults with SB3's and SBX's, on tasks that have no preset. The peers' results are kept."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory
from typing import Any

import click
from matplotlib.figure import Figure
from no_preset_tasks import STEPS, TASKS
from whole_runs import BENCHMARKS_DIRECTORY, run_command

PEER_RESULTS = BENCHMARKS_DIRECTORY / "no_preset_peers.jsonl"
FIRST_SEED = 100
RUN_KEYS = ("tool", "algorithm", "task", "seed", "steps")
COLORS = {"zoo": "#e6550d", "sbx": "#3182bd", "sb3": "#756bb1"}
COLUMN_COUNT = 4

Result = dict[str, Any]
Curve = Sequence[Sequence[float]]

zoo_results_option = click.option(
    "--zoo-results", type=click.Path(path_type=Path), default="runs/no_preset.jsonl", show_default=True
)
half_option = click.option("--half", type=click.Choice(["tuning", "test"]), required=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("run")
@click.argument("tool", type=click.Choice(["zoo", "sb3", "sbx"]))
@click.argument("algorithms", nargs=-1, type=click.Choice(list(STEPS)))
@half_option
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--steps", type=int, help="In place of the algorithm's own number.")
@click.option("--python", default=sys.executable, help="The Python that has the tool and the tasks' packages.")
@zoo_results_option
def run_missing(
    tool: str, algorithms: Sequence[str], half: str, seed_count: int, steps: int | None, python: str, zoo_results: Path
) -> None:
    """Perform the runs that the tool's results file lacks, so that it can be stopped and started again."""
    path = zoo_results if tool == "zoo" else PEER_RESULTS
    path.parent.mkdir(parents=True, exist_ok=True)
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        for name, task in TASKS.items():
            for algorithm in [each for each in algorithms or STEPS if each in task.algorithms and task.half == half]:
                arguments = tool, algorithm, name, seed, steps or STEPS[algorithm]
                if any(arguments == tuple(map(result.get, RUN_KEYS)) for result in read_results(path)):
                    continue
                with TemporaryDirectory() as directory:
                    output = run_command([python, BENCHMARKS_DIRECTORY / "no_preset_run.py", *arguments], directory)
                result = dict(zip(RUN_KEYS, arguments, strict=True)) | json.loads(output.splitlines()[-1])
                with path.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)


@main.command("report")
@half_option
@click.option("--steps", type=int, help="Compare at this step of the peers' runs, with zoo's runs of this length.")
@click.option("--plot", type=click.Path(path_type=Path), help="The path for a plot of return against time.")
@zoo_results_option
def print_report(half: str, steps: int | None, plot: Path | None, zoo_results: Path) -> None:
    """Each tool's mean return with its standard error over seeds, and its CPU seconds to the better peer's mean.

    For zoo, it adds the largest share of a run's best gain that its final agent has lost.
    """
    curves: dict[tuple[str, str], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for result in read_results(zoo_results) + read_results(PEER_RESULTS):
        is_peer, full_steps = result["tool"] != "zoo", STEPS[result["algorithm"]]
        curve = [point for point in result["curve"] if not steps or point[0] <= steps]
        has_length = result["steps"] == (full_steps if is_peer else steps or full_steps)
        if TASKS[result["task"]].half == half and has_length and curve and curve[-1][0] > 0.99 * (steps or 0):
            curves[result["task"], result["algorithm"]][result["tool"]].append(curve)
    for (task, algorithm), by_tool in sorted(curves.items()):
        scores = {tool: [curve[-1][2] for curve in tool_curves] for tool, tool_curves in by_tool.items()}
        goal = max((mean(values) for tool, values in scores.items() if tool != "zoo"), default=math.inf)
        for tool, values in scores.items():
            error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
            seconds = median(find_seconds_to_goal(curve, goal) for curve in by_tool[tool])
            summary = f"{mean(values):10.2f} ± {error:<8.2f}{len(values)} seeds {seconds:8.1f} s to {goal:.2f}"
            loss = f"  lost {max(map(compute_lost_share, by_tool[tool])):.0%}" if tool == "zoo" else ""
            click.echo(f"{task:19}{algorithm:5}{tool:5}{summary}{loss}")
    if plot:
        draw_curves(plot, {f"{algorithm} {task}": by_tool for (task, algorithm), by_tool in sorted(curves.items())})


def read_results(path: Path) -> list[Result]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def compute_lost_share(curve: Curve) -> float:
    """`curve` starts with the untrained policy."""
    scores = [score for *_, score in curve]
    return (max(scores) - scores[-1]) / ((max(scores) - scores[0]) or 1)


def draw_curves(path: Path, curves: Mapping[str, Mapping[str, Sequence[Curve]]]) -> None:
    row_count = math.ceil(len(curves) / COLUMN_COUNT)
    figure, lines = Figure(figsize=(3 * COLUMN_COUNT, 2.2 * row_count), dpi=80, layout="constrained"), {}
    for index, (title, by_tool) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, index, title=title, xscale="log")
        for tool, tool_curves in by_tool.items():
            for curve in tool_curves:
                _, seconds, scores = zip(*(point for point in curve if point[0]), strict=True)
                (lines[tool],) = axes.plot(seconds, scores, ".-", color=COLORS[tool], linewidth=1)
        axes.set(xlim=(3, 1000), xticks=[10, 100, 1000], xticklabels=["10", "100", "1,000"])
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds on one core")
    figure.supylabel("return")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(path)


def find_seconds_to_goal(curve: Curve, goal: float) -> float:
    return next((seconds for _, seconds, score in curve if score >= goal), math.inf)


if __name__ == "__main__":
    main()
