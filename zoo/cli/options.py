"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]


class CountType(click.ParamType[int]):
    name = "N"

    def __init__(self, minimum: int = 0) -> None:
        self.minimum = minimum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from zoo.config.fields import parse_count

        try:
            count = parse_count(value)
        except ValueError as error:
            self.fail(f"{value!r} {error}.", param, ctx)
        if count < self.minimum:
            self.fail(f"{value!r} must be at minimum {self.minimum}.", param, ctx)
        return count


COUNT, POSITIVE = CountType(), CountType(minimum=1)
PATH = click.Path(path_type=Path)

import_option = click.option(
    "--import", "imports", multiple=True, metavar="MODULE", help="Import a module that registers what you use."
)
env_option = click.option("--env", metavar="ID", help="Use this environment instead of the saved one.")
ray_option = click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster, or on `local`.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def environment_options(command: Command) -> Command:
    """Add the options that describe an environment. The command receives them as one dict, `env_options`."""

    @import_option
    @click.option("--env-kwarg", multiple=True, metavar="KEY=VALUE", help="An argument for the environment.")
    @click.option(
        "--wrapper", multiple=True, metavar="MODULE:NAME", help="A wrapper. NAME may take (key=literal, ...)."
    )
    @click.option("--max-episode-steps", type=POSITIVE, help="The time limit of an episode.")
    @functools.wraps(command)
    def collect_options(imports: Sequence[str], env_kwarg: Sequence[str], wrapper: Sequence[str], **rest: Any) -> None:
        from zoo.config.parsing import split_assignments
        from zoo.storage.environment.literals import parse_argument

        kwargs = {key: parse_argument(text) for key, text in split_assignments(env_kwarg, "--env-kwarg").items()}
        options = {"imports": imports, "env_kwargs": kwargs, "max_episode_steps": rest.pop("max_episode_steps")}
        if wrapper:
            options["wrappers"] = [] if list(wrapper) == ["none"] else wrapper
        command(env_options=options, **rest)

    return collect_options


def import_modules(imports: Sequence[str]) -> None:
    """Import the user's modules. Without any, Gymnasium is not imported either."""
    if imports:
        from zoo.storage.environment.restoring import import_user_modules

        import_user_modules(imports)


def find_agent(names: Sequence[str]) -> Path:
    """Return the directory of AGENT, which is one argument or the pair ALGO ENV. Print the selection to stderr."""
    from zoo.hub.locate import describe_agent, find_default_agent, locate_agent

    if len(names) > 2:
        raise click.UsageError("AGENT is one name, or the two words ALGO ENV.")
    directory = locate_agent(*names) if names else find_default_agent()
    click.echo(f"Using {describe_agent(directory, *names[:1])}", err=True)
    return directory
