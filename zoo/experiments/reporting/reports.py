"""Comparing runs: a table, a plot, or a page with both."""

import base64
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from zoo.config.parsing import format_setting_value
from zoo.experiments.reporting.groups import Group, find_differing_settings, read_groups
from zoo.experiments.statistics import Estimate
from zoo.utils.errors import ZooError
from zoo.utils.files import write_output
from zoo.utils.formatting import format_number

SUFFIXES = (".html", ".png", ".svg", ".pdf")
COLUMNS = ("group", "runs", "mean [95% interval]", "IQM [95% interval]", "steps", "time")


@dataclass(frozen=True)
class Report:
    """A comparison of runs, as returned by `zoo.report`.

    Attributes:
        groups: One group per set of runs that differ only in their seed. Each has `label`, `algorithm`, `env`,
            `settings`, `runs` and `scores`, and the estimates `mean` and `iqm` with 95% bootstrap intervals.
    """

    groups: list[Group]

    @property
    def sections(self) -> dict[str, list[Group]]:
        """The groups by environment name. Returns are not comparable across environments, so each has its own table."""
        return {group.env: [each for each in self.groups if each.env == group.env] for group in self.groups}

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return one JSON-serialisable dict per group, as `zoo report --json` prints them."""
        return [
            {
                "group": group.label,
                "algorithm": group.algorithm,
                "environment": group.env,
                "mean": group.mean and group.mean._asdict(),
                "iqm": group.iqm and group.iqm._asdict(),
                "settings": {name: group.settings.get(name) for name in differing},
                "runs": [
                    {"path": str(run.path), "status": run.record.status, "score": run.score}
                    | {"is_truncated": run.is_truncated, "steps": run.steps, "seconds": run.seconds}
                    for run in group.runs
                ],
            }
            for groups in self.sections.values()
            for differing in [find_differing_settings(groups)]
            for group in groups
        ]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write an HTML page, or only the plot, according to the suffix of `path`: .html, .png, .svg or .pdf."""
        from zoo.experiments.reporting.plot import draw_figure

        path = Path(path)
        suffix = _validate_suffix(path)
        titled_sections = {get_section_title(groups): groups for groups in self.sections.values()}
        content = self._render_page().encode() if suffix == ".html" else draw_figure(titled_sections, suffix[1:])
        write_output(path, content)

    def _render_page(self) -> str:
        import jinja2

        from zoo.experiments.reporting.plot import cycle_styles, draw_figure

        sections = [
            {
                "env": get_section_title(groups),
                "groups": groups,
                "rows": list(zip(groups, make_table_rows(groups), cycle_styles(), strict=False)),
                "differing": find_differing_settings(groups),
                "plot": base64.b64encode(draw_figure({env: groups}, "svg", is_standalone=False)).decode(),
            }
            for env, groups in self.sections.items()
        ]
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        templates.filters["text"] = lambda path: format_setting_value(str(path))
        return templates.get_template("report.html").render(sections=sections, columns=COLUMNS)


def report(runs: Any, out: str | os.PathLike[str] | None = None) -> Report:
    """Group runs that differ only in their seed, and compare the groups.

    Args:
        runs: A directory with runs at any depth, a result of `train`, `train_seeds` or `tune`, or a list of those.
        out: A file to write: an .html page, or a .png, .svg or .pdf plot.

    Returns:
        The report.
    """
    if out is not None:
        _validate_suffix(Path(out))
    sources: Iterable[Any] = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    result = Report(read_groups(Path(getattr(each, "path", each)) for each in sources))
    if out is not None:
        result.write(out)
    return result


def make_table_rows(groups: list[Group]) -> list[list[str]]:
    """Format a row of `COLUMNS` per group. The largest return gets 4 significant digits, which sets the decimals."""
    largest = max((abs(score) for group in groups for score in group.scores), default=0) or 1
    decimals = min(max(3 - math.floor(math.log10(largest)), 0), 8)
    rows = []
    for group in groups:
        intervals = [_format_interval(estimate, decimals) for estimate in (group.mean, group.iqm)]
        steps, seconds = fmean(run.steps for run in group.runs), fmean(run.seconds for run in group.runs)
        rows.append([group.label, _describe_run_count(group), *intervals, f"{steps:,.0f}", _format_duration(seconds)])
    return rows


def get_section_title(groups: list[Group]) -> str:
    """Return the environment's name, marked as modified only if every group modifies it."""
    environments = [group.runs[0].record.environment for group in groups]
    return environments[0].label if all(each.is_modified for each in environments) else environments[0].name


def _describe_run_count(group: Group) -> str:
    scores = [run.record.score for run in group.runs if run.is_finished]
    counts = {"unfinished": len(group.runs) - len(scores), "truncated": sum(run.is_truncated for run in group.runs)}
    counts["scored in training"] = sum(score.source == "training" for score in scores if score)
    notes = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"{len(group.runs)} ({notes})" if notes else str(len(group.runs))


def _format_interval(estimate: Estimate | None, decimals: int) -> str:
    if estimate is None:
        return "none yet"
    numbers = [number for number in estimate if number is not None]
    magnitude = max(map(abs, numbers))
    lacks_digits = 0 < magnitude < 10.0 ** (1 - decimals)  # It would show fewer than two significant digits.
    value, *bounds = (format_number(each, magnitude) if lacks_digits else f"{each:z.{decimals}f}" for each in numbers)
    return f"{value} [{', '.join(bounds)}]" if bounds else value


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(min(seconds, 1e12))))


def _validate_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise ZooError(f"A report's file name ends in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}, unlike {path}.")
    return path.suffix.lower()
