"""`zoo export`, `zoo push` and `zoo pull`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import zoo
from zoo.cli.options import PATH, env_option, environment_options, find_agent, import_option
from zoo.cli.output import print_score, print_table
from zoo.interop.formats import FORMATS


@click.command()
@click.argument("agent", nargs=-1, required=True, metavar="AGENT")
@click.option("--format", type=click.Choice(list(FORMATS)), help="[default: as FILE ends, else onnx]")
@click.option("-o", "--out", type=PATH, required=True, metavar="FILE", help="The file to write.")
@click.option("--opset", type=int, metavar="N", help="ONNX's operator set, from 15 to 23.  [default: 20]")
@click.option("--force", is_flag=True, help="Replace FILE even if it has another format.")
@import_option
def export(agent: Sequence[str], out: Path, **options: Any) -> None:
    """Write AGENT as a file that runs without zoo: raw observations in, actions out."""
    directory = find_agent(agent)

    zoo.export(directory, out, **options)
    # A pipe or a device may be this process's stdout.
    click.echo(f"Wrote {out}, and checked that it gives the agent's actions.", err=not out.is_file())


@click.command()
@click.argument("agent", nargs=-1, required=True, metavar="AGENT")
@click.argument("repo")
@click.option("--public", is_flag=True, help="Make a new repository public. An existing one stays as it is.")
@click.option("--dry-run", is_flag=True, help="List the files, and upload nothing.")
@click.option("--force", is_flag=True, help="Replace another model, or an agent for another environment.")
@click.option(
    "--publish-kwarg", "publish_kwargs", multiple=True, metavar="NAME", help="Publish this environment argument too."
)
@env_option
@environment_options
def push(agent: Sequence[str], repo: str, env_options: dict[str, Any], **options: Any) -> None:
    """Upload AGENT, with its card and a replay, to REPO (user/name) on the Hugging Face Hub."""
    directory = find_agent(agent)
    from zoo.storage.commands import format_assignment, format_command, get_rebuild_options

    upload = zoo.push(directory, repo, **options, **env_options)
    env = upload.environment
    print_table(["file", "bytes"], [(name, f"{size:,}") for name, size in upload.files.items()])
    if arguments := [*(format_assignment(*pair) for pair in env.kwargs.items()), *env.wrappers]:
        click.echo(f"Published arguments: {shlex.join(arguments)}")
    if env.withheld_kwargs:
        click.echo(f"Withheld arguments: {', '.join(env.withheld_kwargs)}. --publish-kwarg NAME publishes one.")
    if upload.url is None:
        click.echo(f"Nothing was uploaded. Without --dry-run, these files go to {upload.repo}.")
        return
    click.echo(f"Pushed: {upload.url} ({'private' if upload.is_private else 'public'})")
    click.echo(f"Play:   {format_command('enjoy', f'hf://{upload.repo}', get_rebuild_options(env))}")


@click.command()
@click.argument("repo")
@click.option("--revision", metavar="R", help="A branch, tag or commit.  [default: main]")
@click.option("-o", "--out", type=PATH, metavar="DIR", help="[default: the repository's name]")
@click.option("--force", is_flag=True, help="Replace the agent's files in DIR, whatever they hold.")
@import_option
def pull(repo: str, out: Path | None, **options: Any) -> None:
    """Download the agent in REPO (user/name) from the Hugging Face Hub."""
    from zoo.storage.agent_config import AgentConfig
    from zoo.storage.commands import format_command, get_rebuild_options

    directory = zoo.pull(repo, out, **options)
    config = AgentConfig.from_directory(directory)
    click.echo(f"Pulled {config.algorithm.name} on {config.environment.label}.")
    if config.score:
        print_score(config.score)
    click.echo(f"Folder: {directory}")
    rebuild_options = get_rebuild_options(config.environment)
    click.echo(f"Play:   {format_command('enjoy', directory, rebuild_options)}")
    if rebuild_options:
        click.echo("The repository's author chose those options. Use them only if you trust what they name.", err=True)


COMMANDS = [export, push, pull]
