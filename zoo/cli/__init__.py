"""The `zoo` command. Its modules import torch only inside the commands that need it."""

import atexit
import functools
import gc
import logging
import os
import sys
from typing import Any

import click

from zoo.cli import browse, experiments, play, plugins, share, train
from zoo.cli.stdout import divert_stdout
from zoo.utils.errors import UserCodeError, ZooError, is_command_line
from zoo.utils.version import DISTRIBUTION

OWN_PROCESS = "own process"
"""The context's `obj` when the process exits after the command."""


class _RootGroup(click.Group):
    """Converts user errors, file errors and interrupts to a one-line message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with is_command_line.set(True):
                return super().invoke(ctx)
        except UserCodeError as error:
            user_error = error.__cause__ or error
        except BrokenPipeError:
            raise  # click exits quietly.
        except (ZooError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt as interrupt:
            click.echo(str(interrupt) or "Interrupted.", err=True)
            ctx.exit(128 + getattr(interrupt, "signal_number", 2))
        raise user_error  # Outside the handler, so that its traceback has no wrapper as context.


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a live progress bar replaces stderr.
        print(record.getMessage(), file=sys.stderr)


@click.group(cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name=DISTRIBUTION, prog_name="zoo")
def main() -> None:
    """Train, play, export and share reinforcement-learning agents.

    Start with `zoo list`, then `zoo train ALGO ENV`.
    """
    logger = logging.getLogger("zoo")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    # OpenMP's idle threads spin for milliseconds by default, which starves a second run on the same cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def run() -> None:
    """Run the command as the process's entry point, with the garbage collector tuned for a short startup."""
    # Importing torch makes a million long-lived objects. Scanning them repeatedly takes half a second.
    gc.set_threshold(50_000, 10, 100)
    atexit.register(_skip_last_collection)
    main(prog_name="zoo", obj=OWN_PROCESS)


def _skip_last_collection() -> None:
    # These report each uncollected object as a leak. torch's compiler and exporter import Triton.
    if not sys.modules.keys() & {"triton", "ale_py"}:
        gc.freeze()


def _reserve_stdout_for_json(command: click.Command) -> None:
    """Under `--json`, whatever else the command or its subcommands print goes to stderr."""
    for subcommand in getattr(command, "commands", {}).values():
        _reserve_stdout_for_json(subcommand)
    if not (callback := command.callback):
        return

    @functools.wraps(callback)
    def invoke_callback(**parameters: Any) -> Any:
        if not parameters.get("as_json"):
            return callback(**parameters)
        with divert_stdout(restores_descriptor=click.get_current_context().obj != OWN_PROCESS):
            return callback(**parameters)

    command.callback = invoke_callback


for module in (train, play, browse, share, experiments, plugins):
    for command in module.COMMANDS:
        _reserve_stdout_for_json(command)
        main.add_command(command)
