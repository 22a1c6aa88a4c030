"""`zoo tune` and `zoo report`, and printing the results of experiments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import zoo
from zoo.cli.options import COUNT, PATH, POSITIVE, environment_options, json_option, ray_option
from zoo.cli.output import print_json, print_table

if TYPE_CHECKING:
    from zoo.experiments import Experiment, Report, Tuning
    from zoo.experiments.reporting.groups import Group

MAX_SEED_COUNT = 10_000


class SeedsType(click.ParamType[list[int]]):
    name = "1,2,3"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        seeds: list[int] = []
        for item in value.split(","):
            first, dash, last = item.partition("-")
            if not first.strip() or (dash and not last.strip()):
                self.fail(f"{value!r} must be seeds such as 1,2,3 or 1-5.", param, ctx)
            low, high = (COUNT.convert(end, param, ctx) for end in (first, last or first))
            if not 0 <= high - low < MAX_SEED_COUNT - len(seeds):
                self.fail(f"{value!r} must count upwards, and hold at most {MAX_SEED_COUNT:,} seeds.", param, ctx)
            seeds += range(low, high + 1)
        return seeds


SEEDS = SeedsType()

jobs_option = click.option("--jobs", type=POSITIVE, help="Concurrent runs.  [default: as many as the cores allow]")


@click.command()
@click.argument("algorithm", metavar="ALGO")
@click.argument("env")
@click.option("--trials", type=POSITIVE, help="How many settings to try.  [default: 30, unless --minutes]")
@click.option("--minutes", type=float, metavar="M", help="A time budget, including the check on fresh seeds.")
@click.option("--steps", type=POSITIVE, help="Environment steps in each run.")
@click.option("--goal", type=float, metavar="RETURN", help="Minimise the time to reach this return.")
@click.option("--search", multiple=True, metavar="KEY=RANGE", help="LOW..HIGH, log:LOW..HIGH, or choices A,B,C.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting that stays fixed.")
@click.option("--config", type=PATH, metavar="FILE", help="Settings to start from.")
@click.option("--seeds", type=SEEDS, help="The seeds of each trial.  [default: 0,1,2]")
@click.option("--fresh-seeds", type=SEEDS, help="The seeds that check the best trial.  [default: 100-104]")
@click.option("--out", type=PATH, metavar="DIR", help="The search's directory.  [default: under runs/]")
@jobs_option
@ray_option
@environment_options
def tune(algorithm: str, env: str, assignments: Sequence[str], env_options: dict[str, Any], **options: Any) -> None:
    """Search for the settings with which ALGO does best on ENV."""
    from zoo.config.parsing import parse_assignments, split_assignments

    fixed = parse_assignments(assignments)
    ranges = split_assignments(options.pop("search"), "--search")
    print_tuning(zoo.tune(algorithm, env, search=ranges, fixed=fixed, **options, **env_options))


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=PATH)
@click.option("-o", "--out", type=PATH, metavar="FILE", help="A page (.html), or the plot alone (.png, .svg, .pdf).")
@json_option
def report(runs: Sequence[Path], out: Path | None, as_json: bool) -> None:
    """Compare runs. Each RUN is a run's directory, or a directory with runs below it."""

    result = zoo.report(runs, out)
    if as_json:
        print_json(result.to_dicts())
    elif out:
        click.echo(f"Wrote {out}")
    else:
        _print_report(result)


def print_seeds(experiment: Experiment) -> None:
    from zoo.experiments.reporting.reports import make_table_rows
    from zoo.storage.commands import join_command
    from zoo.training.progress import mark_truncated

    if not experiment.runs:
        return
    rows = []
    for run in experiment.runs:
        score = run.score.summary() if run.score else "none"
        if run.settings.goal is not None:
            score += ", reached the goal" if run.reached_goal else ", did not reach the goal"
        rows.append([run.settings.seed, f"{run.step:,}", f"{run.seconds:.1f} s", score])
    print_table(["seed", "steps", "time", "return"], rows)
    _, _, mean, *_ = make_table_rows(zoo.report(experiment.runs).groups)[0]
    click.echo(f"Mean:   {mean}" + " (95% interval)" * mean.endswith("]") + mark_truncated(*experiment.runs))
    click.echo(f"Folder: {experiment.path}")
    click.echo(f"Next:   {join_command('report', experiment.path, '-o', 'report.html')}")


def print_tuning(tuning: Tuning) -> None:
    from zoo.config.parsing import format_assignments

    click.echo(f"Trial {tuning.trial} was the best of {tuning.trials}: {format_assignments(tuning.settings)}\n")
    if runs := [*tuning.untuned.runs, *tuning.tuned.runs]:
        _print_scores(zoo.report(runs).groups)
        click.echo()
    click.echo(f"{tuning.verdict}\nConfig: {tuning.config}\nNext:   {tuning.train_command}")


def _print_report(result: Report) -> None:
    from zoo.experiments.reporting.groups import find_differing_settings
    from zoo.experiments.reporting.reports import get_section_title

    for index, groups in enumerate(result.sections.values()):
        click.echo("\n" * bool(index) + get_section_title(groups))
        _print_scores(groups)
        if names := find_differing_settings(groups):
            click.echo()
            rows = [[name, *(group.settings.get(name, "") for group in groups)] for name in names]
            print_table(["setting", *(group.label for group in groups)], rows)


def _print_scores(groups: list[Group]) -> None:
    from zoo.experiments.reporting.reports import COLUMNS, make_table_rows

    print_table(COLUMNS, make_table_rows(groups))


COMMANDS = [tune, report]
