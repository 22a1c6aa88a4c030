"""Rewrite the generated blocks of docs/algorithms.md from the algorithms' settings.

    python scripts/write_algorithms_page.py

A block lies between `<!-- generated: NAME -->` and `<!-- end -->`. An algorithm that has none gets a new section.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from zoo.config.parsing import describe_settings, format_setting_value
from zoo.plugin import Algorithm, MinibatchSettings, OffPolicySettings, OnPolicySettings, Settings
from zoo.registry.plugins import get_registry

PAGE = Path(__file__).parents[1] / "docs" / "algorithms.md"
GENERATED_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
GROUPS: dict[type[Settings], str] = {
    Settings: "Every algorithm",
    OffPolicySettings: "Replay",
    OnPolicySettings: "Rollouts",
    MinibatchSettings: "Minibatches",
}


def list_built_in_algorithms() -> list[Algorithm]:
    providers = map(get_registry().get_provider, get_registry().get_algorithm_names())
    return [algorithm for plugin, algorithm in providers if plugin.distribution == "zoo-rl"]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def format_settings_table(schema: type[Settings], inherited: Iterable[str]) -> str:
    settings = [each for each in describe_settings(schema) if each[0] not in inherited]
    rows = [(f"`{name}`", f"`{format_setting_value(default)}`", description) for name, default, description in settings]
    return format_table(["Setting", "Default", "Meaning"], rows) if rows else ""


def format_changed_defaults(schema: type[Settings], base: type[Settings]) -> str:
    defaults, base_defaults = (each().model_dump(mode="json") for each in (schema, base))
    changed = [
        f"`{name}={format_setting_value(defaults[name])}`"
        for name in base_defaults
        if defaults[name] != base_defaults[name]
    ]
    return f" These defaults differ: {', '.join(changed)}." if changed else ""


def format_overview(algorithms: Sequence[Algorithm]) -> str:
    rows = [(f"[`{each.name}`](#{each.name})", ", ".join(each.actions), each.summary) for each in algorithms]
    return format_table(["Algorithm", "Actions", "Summary"], rows)


def format_shared_settings(algorithms: Sequence[Algorithm]) -> str:
    blocks = []
    for schema, title in GROUPS.items():
        blocks.append(f"### {title}")
        base = next((each for each in schema.__bases__ if each in GROUPS), None)
        if base:
            names = ", ".join(f"`{each.name}`" for each in algorithms if issubclass(each.settings, schema))
            blocks.append(f"For {names}.{format_changed_defaults(schema, base)}")
        blocks.append(format_settings_table(schema, base.model_fields if base else ()))
    return "\n\n".join(blocks)


def format_algorithm_settings(algorithm: Algorithm, algorithms: Sequence[Algorithm]) -> str:
    """Return the settings that `algorithm` adds to its nearest base class that has a section on the page."""
    titles = GROUPS | {each.settings: each.name for each in reversed(algorithms)}
    base: Any = next(each for each in algorithm.settings.__mro__ if titles.get(each, algorithm.name) != algorithm.name)
    assert issubclass(base, Settings)
    link = f"[{titles[base]}](#{titles[base].lower().replace(' ', '-')})"
    blocks = [
        f"Paper: {algorithm.paper}",
        f"It has the settings under {link}.{format_changed_defaults(algorithm.settings, base)}",
        format_settings_table(algorithm.settings, base.model_fields),
    ]
    return "\n\n".join(filter(None, blocks))


def render_page(page: str) -> str:
    algorithms = list_built_in_algorithms()
    generated = {each.name: format_algorithm_settings(each, algorithms) for each in algorithms}
    for name in generated:
        if f"<!-- generated: {name} -->" not in page:
            page += f"\n## {name}\n\n<!-- generated: {name} -->\n<!-- end -->\n"
    generated |= {"overview": format_overview(algorithms), "shared": format_shared_settings(algorithms)}
    return GENERATED_BLOCK.sub(lambda match: f"{match[1]}{generated[match[2]]}\n\n{match[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(render_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
