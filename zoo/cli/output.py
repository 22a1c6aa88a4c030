"""Results on stdout."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from zoo.cli.stdout import get_result_stream

if TYPE_CHECKING:
    from zoo.storage.agent_config import Score

MIN_WRAP_WIDTH = 24


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2), file=get_result_stream())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Only the last column wraps, and only on a terminal, so names stay searchable."""
    # Importing rich for this would take an eighth of the time of `zoo list`.
    lines = [list(columns), *([*map(str, row)] for row in rows)]
    widths = [max(len(line[column]) for line in lines) + 2 for column in range(len(columns) - 1)]
    wrap_width = shutil.get_terminal_size().columns - sum(widths) if sys.stdout.isatty() else 0
    for line_index, (*cells, last) in enumerate(lines):
        if wrap_width >= MIN_WRAP_WIDTH:
            wrapped = textwrap.wrap(last, wrap_width, break_long_words=False, break_on_hyphens=False)
            last = ("\n" + " " * sum(widths)).join(wrapped)
        click.secho(("".join(map(str.ljust, cells, widths, strict=True)) + last).rstrip(), bold=line_index == 0)


def print_score(score: Score) -> None:
    click.echo(f"Return: {score.summary()}")
    if score.info:
        click.echo("Info:   " + ", ".join(f"{name} {value:.4g}" for name, value in score.info.items()))
