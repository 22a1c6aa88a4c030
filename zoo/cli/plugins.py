"""`zoo plugin`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from zoo.cli.options import PATH, import_modules, import_option, json_option
from zoo.cli.output import print_json, print_table
from zoo.utils.errors import ZooError

if TYPE_CHECKING:
    from zoo.registry.plugins import Plugin

COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


@click.group()
def plugin() -> None:
    """List the installed plugins, write a new one, or check one."""


@plugin.command("list")
@json_option
@import_option
def list_plugins(as_json: bool, imports: Sequence[str]) -> None:
    """Show each plugin's version and what it adds, or why it failed to load."""
    entries = [_describe_plugin(each) for each in _load_plugins(imports)]
    if as_json:
        print_json(entries)
        return
    rows = [(each["name"], each["distribution"], each["version"], _format_contents(each)) for each in entries]
    print_table(["plugin", "distribution", "version", "adds"], rows)


@plugin.command()
@click.argument("name")
@click.option("--out", "-o", type=PATH, metavar="DIR", help="The directory.  [default: zoo-NAME]")
def new(name: str, out: Path | None) -> None:
    """Write an installable plugin with an algorithm NAME that already learns."""
    from zoo.kit.scaffold import derive_algorithm_name, write_plugin

    name = derive_algorithm_name(name)
    directory = out or Path(f"zoo-{name}")
    write_plugin(name, directory)
    # pip would look up a bare name in a package index.
    path = shlex.quote(str(directory) if directory.is_absolute() else f"./{directory}")
    click.echo(f"Wrote {directory}. Next:")
    click.echo(f"  pip install -e {path}\n  zoo train {name} CartPole-v1\n  zoo plugin check {name}")


@plugin.command()
@click.argument("name")
@click.option("--only", multiple=True, metavar="CHECK", help="learns, loads, reproduces, resumes, exports or compiles.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting for the suite's runs.")
@click.option("--out", type=PATH, metavar="DIR", help="Keep the suite's runs in this directory.")
@json_option
@import_option
def check(
    name: str, only: Sequence[str], assignments: Sequence[str], out: Path | None, as_json: bool, imports: Sequence[str]
) -> None:
    """Run the conformance suite on the algorithm NAME, or on each algorithm of the plugin NAME."""
    from zoo.config.parsing import SettingsSource, parse_assignments

    algorithms = _resolve_algorithms(name, imports)
    settings = [SettingsSource("--set", parse_assignments(assignments))]
    from zoo.kit.conformance import check_algorithm

    results = []
    for algorithm in algorithms:
        for result in check_algorithm(algorithm, only, settings, out):
            results.append(result)
            if not as_json:
                status = click.style(f"{result.status:7}", COLOURS[result.status])
                click.echo(f"{status}  {algorithm} {result.check:10}  {result.actions:10}  {result.detail}")
    if as_json:
        print_json([asdict(result) for result in results])
    if failures := [result for result in results if result.status == "failed"]:
        # One bug fails most checks, so the first traceback is enough.
        click.echo(next((each.traceback for each in failures if each.traceback), ""), err=True, nl=False)
        raise ZooError(f"{len(failures)} of {len(results)} checks failed.")


def _load_plugins(imports: Sequence[str]) -> list[Plugin]:
    from zoo.registry.plugins import get_registry

    import_modules(imports)
    return get_registry().plugins


def _describe_plugin(plugin: Plugin) -> dict[str, Any]:
    """Run every hook, since any of them may be the one that fails."""
    from zoo.registry.hooks import ARGUMENTS

    calls = {kind: plugin.get_registrations(kind) for kind in ARGUMENTS if plugin.implements(kind)}
    adds = {kind: list(dict.fromkeys(_get_display_name(values[0]) for values in calls[kind])) for kind in calls}
    details = {"name": plugin.name, "distribution": plugin.distribution, "version": plugin.version}
    return details | {"adds": {} if plugin.error else adds, "error": plugin.error}


def _get_display_name(item: Any) -> str:
    name = getattr(item, "__name__", None) or getattr(item, "name", type(item).__name__)
    return item if isinstance(item, str) else str(name)


def _format_contents(entry: dict[str, Any]) -> str:
    if entry["error"]:
        return f"failed to load: {entry['error']}"
    kinds = [f"{kind}: {', '.join(names)}" if names else kind for kind, names in entry["adds"].items()]
    return "; ".join(kinds) or "nothing: no function is marked @hookimpl"


def _resolve_algorithms(name: str, imports: Sequence[str]) -> list[str]:
    from zoo.registry.plugins import get_registry

    matches = [each for each in _load_plugins(imports) if name in (each.name, each.distribution)]
    if not matches or name in get_registry().get_algorithm_names():
        return [get_registry().get_algorithm(name).name]
    if algorithms := [algorithm.name for each in matches for (algorithm,) in each.get_registrations("algorithms")]:
        return algorithms
    problem = f"failed to load: {matches[0].error}" if matches[0].error else "has no algorithm to check."
    raise ZooError(f"The plugin {name} {problem}")


COMMANDS = [plugin]
