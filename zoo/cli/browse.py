"""`zoo list` and `zoo info`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from zoo.cli.options import find_agent, import_modules, import_option, json_option
from zoo.cli.output import print_json, print_score, print_table
from zoo.utils.errors import ZooError

if TYPE_CHECKING:
    from zoo.storage.agent_config import AgentConfig
    from zoo.storage.run_directory import RunRecord


@click.command("list")
@click.argument("kind", type=click.Choice(["algorithms", "agents", "runs"]), default="algorithms")
@json_option
def list_items(kind: str, as_json: bool) -> None:
    """List the installed algorithms, the agents ready to play, or the runs under runs/."""
    entries = {"algorithms": _list_algorithms, "agents": _list_agents, "runs": _list_runs}[kind](as_json)
    if as_json:
        print_json(entries)
    elif entries:
        columns = [name.replace("_", " ") for name in entries[0]]
        print_table(columns, [[*map(_format_cell, each.values())] for each in entries])
    else:
        click.echo(f"There are no {kind} here yet.", err=True)


@click.command()
@click.argument("name", nargs=-1, required=True, metavar="ALGO|AGENT")
@json_option
@import_option
def info(name: Sequence[str], as_json: bool, imports: Sequence[str]) -> None:
    """Describe an algorithm and its settings, or an agent."""
    import_modules(imports)
    if len(name) == 1 and Path(name[0]).name == name[0] and not Path(name[0]).exists():
        _describe_algorithm(name[0], as_json)
    else:
        _describe_agent(name, as_json)


def _list_algorithms(as_json: bool) -> list[dict[str, Any]]:
    from zoo.registry.plugins import get_registry

    return [
        {"name": each.name, "actions": each.actions, "distribution": plugin.distribution, "summary": each.summary}
        for plugin, each in map(get_registry().get_provider, get_registry().get_algorithm_names())
    ]


def _list_agents(as_json: bool) -> list[dict[str, Any]]:
    from zoo.hub.locate import iterate_finished_runs, list_bundled_agents

    agents: list[tuple[RunRecord | AgentConfig, int, str, Path]] = [
        *((record, record.step, "run", run.agent) for run, record in iterate_finished_runs()),
        *((config, config.steps_trained, "shipped", path) for path, config in list_bundled_agents()),
    ]
    entries = []
    for record, steps, source, path in agents:
        # A bundled agent is selected by ALGO ENV, so its long path appears only in the JSON.
        label = str(path) if source == "run" else source
        location = {"source": source, "path": str(path)} if as_json else {"source": label}
        entries.append(_describe_record(record, steps, as_json) | location)
    return entries


def _list_runs(as_json: bool) -> list[dict[str, Any]]:
    from zoo.storage.run_directory import find_local_runs

    entries = []
    for run in find_local_runs():
        try:
            record = run.read_record()
            entry = _describe_record(record, record.step, as_json)
            entries.append(entry | {"status": record.status, "path": str(run.path)})
        except ZooError as error:
            click.echo(error, err=True)
    return entries


def _describe_record(record: RunRecord | AgentConfig, steps: int, as_json: bool) -> dict[str, Any]:
    entry = {"algorithm": record.algorithm.name, "environment": record.environment.name}
    if not as_json:
        mean_return = record.score and record.score.format_return()
        return entry | {"environment": record.environment.label, "steps": f"{steps:,}", "return": mean_return}
    return entry | {
        "is_modified": record.environment.is_modified,
        "steps": steps,
        "mean_return": record.score and record.score.mean_return,
        "std_return": record.score and record.score.std_return,
        "score_source": record.score and record.score.source,
        "truncated_episodes": record.score and record.score.cut_episodes,
    }


def _format_cell(value: Any) -> str:
    return ", ".join(value) if isinstance(value, tuple) else value or ""


def _describe_algorithm(name: str, as_json: bool) -> None:
    from zoo.config.parsing import describe_settings, format_setting_value
    from zoo.registry.plugins import get_registry

    plugin, algorithm = get_registry().get_provider(name)
    settings = describe_settings(algorithm.settings)
    details = {
        "paper": algorithm.paper,
        "actions": algorithm.actions,
        "distribution": f"{plugin.distribution} {plugin.version}",
        "presets": tuple(dict(get_registry().get_presets(algorithm))),
    }
    if as_json:
        descriptions = {key: {"default": default, "help": text} for key, default, text in settings}
        print_json({"name": algorithm.name, "summary": algorithm.summary, **details, "settings": descriptions})
        return
    click.echo(f"{algorithm.name}: {algorithm.summary}")
    for key, value in details.items():
        if value:
            click.echo(f"{key.capitalize()}: {_format_cell(value)}")
    if not algorithm.reproducible:
        click.echo("A seed does not reproduce this algorithm's weights.")
    click.echo()
    rows = [(key, format_setting_value(default), text) for key, default, text in settings]
    print_table(["setting", "default", "meaning"], rows)


def _describe_agent(name: Sequence[str], as_json: bool) -> None:
    from zoo.config.parsing import format_setting_value
    from zoo.storage.agent_config import AgentConfig
    from zoo.storage.commands import format_command, get_all_options, get_rebuild_options

    config = AgentConfig.from_directory(find_agent(name))
    if as_json:
        print_json(config.model_dump(mode="json"))
        return
    env = " ".join([config.environment.name, shlex.join(get_all_options(config.environment))]).strip()
    click.echo(f"{config.algorithm.name} on {env}, trained for {config.steps_trained:,} steps from seed {config.seed}")
    if config.score:
        print_score(config.score)
    click.echo("Made by: " + ", ".join(f"{library} {version}" for library, version in config.versions.items()))
    click.echo(f"Play:   {format_command('enjoy', name, get_rebuild_options(config.environment))}\n")
    print_table(["setting", "value"], [(key, format_setting_value(value)) for key, value in config.settings.items()])


COMMANDS = [list_items, info]
