"""`zoo train` and `zoo resume`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import zoo
from zoo.cli.experiments import SEEDS, jobs_option, print_seeds, print_tuning
from zoo.cli.options import COUNT, PATH, POSITIVE, env_option, environment_options, ray_option
from zoo.cli.output import print_score

if TYPE_CHECKING:
    from zoo.config.parsing import SettingsSource
    from zoo.experiments import Experiment
    from zoo.training.run import Run


@click.command()
@click.argument("algorithm", metavar="ALGO")
@click.argument("env")
@click.option("--steps", type=POSITIVE, help="Environment steps to train for, such as 100k.")
@click.option("--seed", type=COUNT, help="Seeds every random number generator.  [default: 0]")
@click.option("--seeds", type=SEEDS, help="Train a run for each of these seeds, in parallel.")
@jobs_option
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting; see `zoo info ALGO`.")
@click.option("--config", type=PATH, metavar="FILE", help="A YAML file of settings.")
@click.option("--out", type=PATH, metavar="DIR", help="The run directory.  [default: under runs/]")
@click.option("--goal", type=float, metavar="RETURN", help="Stop once the mean return reaches this.")
@click.option("--render", is_flag=True, help="Show the first environment while it trains.")
@click.option("--engine", type=click.Choice(["auto", "eager", "compiled"]), help="auto compiles long runs.")
@click.option("--device", metavar="D", help="A torch device, such as cpu or cuda.")
@ray_option
@click.option("--from", "start_from", metavar="AGENT", help="Start from this agent's policy.")
@environment_options
def train(algorithm: str, env: str, seeds: list[int] | None, jobs: int | None, render: bool, **flags: Any) -> None:
    """Train an agent with ALGO on the Gymnasium environment ENV."""
    options = flags.pop("env_options") | {name: flags.pop(name) for name in ("out", "start_from", "ray")}
    options["config"] = _make_sources(flags.pop("config"), flags.pop("assignments"), flags)
    if seeds:
        if render or flags["seed"] is not None:
            raise click.UsageError(f"--seeds can't be combined with {'--render' if render else '--seed'}.")
        from zoo.experiments import train_seeds

        _run_and_print_seeds(lambda: train_seeds(algorithm, env, seeds, jobs=jobs, **options))
        return
    if jobs:
        raise click.UsageError("--jobs needs --seeds.")
    if not options["imports"] and ":" not in env:
        _check_setting_names(algorithm, options["config"])

    _print_run(zoo.train(algorithm, env, render=render, **options))


@click.command()
@click.argument("run", type=PATH)
@click.option("--steps", type=POSITIVE, help="A new total, to extend the run.")
@click.option("--checkpoint", type=COUNT, metavar="STEP", help="Resume from this checkpoint, not the newest.")
@jobs_option
@ray_option
@env_option
@environment_options
def resume(
    run: Path, steps: int | None, checkpoint: int | None, jobs: int | None, env_options: dict[str, Any], **options: Any
) -> None:
    """Continue the run, the seeds or the search in the directory RUN, as if it had never stopped."""
    from zoo import experiments
    from zoo.experiments.layout import SEEDS_RECORD, TUNING_RECORD
    from zoo.storage.run_directory import RunDirectory

    if (run / TUNING_RECORD).exists():
        if steps or checkpoint is not None:
            raise click.UsageError("A search keeps its steps. For more trials, repeat `zoo tune` with its --out.")
        print_tuning(experiments.resume_tuning(run, jobs=jobs, **options, **env_options))
    elif (run / SEEDS_RECORD).exists():
        if checkpoint is not None:
            raise click.UsageError("--checkpoint is for one run. Name a seed's directory.")
        _run_and_print_seeds(lambda: experiments.resume_seeds(run, steps=steps, jobs=jobs, **options, **env_options))
    else:
        RunDirectory(run).read_record()
        if jobs:
            raise click.UsageError("--jobs is for a directory of seeds, or a search.")

        _print_run(zoo.resume(run, steps=steps, checkpoint=checkpoint, **options, **env_options))


def _make_sources(config: Path | None, assignments: Sequence[str], flags: dict[str, Any]) -> list[SettingsSource]:
    from zoo.config.parsing import SettingsSource, parse_assignments, read_mapping

    sources = [SettingsSource(str(config), read_mapping(config))] if config else []
    sources.append(SettingsSource("--set", parse_assignments(assignments)))
    return sources + [SettingsSource(f"--{name}", {name: value}) for name, value in flags.items() if value is not None]


def _check_setting_names(algorithm: str, sources: Sequence[SettingsSource]) -> None:
    """Report a misspelt name before torch is imported, which takes seconds."""
    from zoo.config.parsing import check_setting_names
    from zoo.registry.plugins import get_registry

    check_setting_names(get_registry().get_algorithm(algorithm).settings, sources)


def _run_and_print_seeds(run_seeds: Callable[[], Experiment]) -> None:
    from zoo.experiments import SeedsError

    try:
        print_seeds(run_seeds())
    except SeedsError as error:
        print_seeds(error.experiment)
        raise


def _print_run(run: Run) -> None:
    outcome = "and reached" if run.reached_goal else "but did not reach"
    goal_suffix = "" if run.settings.goal is None else f", {outcome} the goal of {run.settings.goal:g}"
    click.echo(f"Trained {run.algorithm} on {run.env} for {run.step:,} steps in {run.seconds:.1f} s{goal_suffix}.")
    if run.score:
        print_score(run.score)
    click.echo(f"Folder: {run.path}")
    click.echo(f"Next:   {run.command('enjoy')}")


COMMANDS = [train, resume]
