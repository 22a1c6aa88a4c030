"""Write docs/commands.md from the commands' own help."""

from collections.abc import Iterator
from pathlib import Path

import click

from zoo.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
INTRODUCTION = """\
# Commands

`make docs` generates this page from the commands' help.

- `ENV` is any Gymnasium id, or `module:Name-v0` for one that a module registers.
- `AGENT` is a run directory, an agent directory, `hf://user/repo[@revision]`, a Hub URL, or `ALGO ENV`, which
  means the newest finished run under `runs/`, else the bundled agent. The command prints which one it selected.
- Results go to stdout, and progress to stderr.
- The exit status is 1 or 2 for a user error, 130 after Ctrl-C and 143 after SIGTERM.

| Variable | Effect |
|---|---|
| `ZOO_CACHE` | The cache directory for compiled updates |
| `ZOO_PLUGINS` | Load only these plugins, separated by commas |
| `CXX` | The C++ compiler |
"""


def render_sections(group: click.Group, parent: click.Context) -> Iterator[str]:
    for name, command in group.commands.items():
        context = click.Context(command, parent, name, terminal_width=100)
        if isinstance(command, click.Group):
            yield from render_sections(command, context)
        else:
            yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"


def render_page() -> str:
    return "\n".join(
        [INTRODUCTION, *render_sections(main, click.Context(main, info_name="zoo", **main.context_settings))]
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
