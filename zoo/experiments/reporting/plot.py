"""Learning curves of groups of runs, against steps and against time."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from zoo.experiments.reporting.groups import Group
from zoo.experiments.statistics import Array, compute_mean_band
from zoo.storage.metrics import EVAL_RETURN, RETURN, SECONDS, STEP
from zoo.training.progress import TRUNCATED_MARK

# Okabe and Ito's colours stay distinct for colour-blind readers.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
DASHES = ("solid", "dashed", "dotted", "dashdot")
MAX_POINTS = 200
MAX_LEGEND_ENTRIES = len(COLORS) * len(DASHES)
TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
# Disable math parsing of names, and make SVG output deterministic.
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "zoo"}


def cycle_styles() -> Iterator[tuple[Any, str]]:
    """Yield a (dash, colour) pair for each of an environment's groups."""
    return itertools.cycle(itertools.product(DASHES, COLORS))


def select_metric(groups: Sequence[Group]) -> str:
    """Select the evaluation return if every group has a curve of it, and the training return otherwise."""

    def has_curve(group: Group, column: str) -> bool:
        return any(len(run.get_rows_with(column)) > 1 for run in group.runs)

    lacks_evaluations = any(has_curve(group, RETURN) and not has_curve(group, EVAL_RETURN) for group in groups)
    return RETURN if lacks_evaluations else EVAL_RETURN


def draw_figure(sections: dict[str, list[Group]], file_format: str, is_standalone: bool = True) -> bytes:
    """Render one row of plots per environment. `is_standalone` adds titles and legends."""
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        heights = [
            3.9 + is_standalone * (0.4 + 0.12 * min(len(each), MAX_LEGEND_ENTRIES)) for each in sections.values()
        ]
        figure = Figure(figsize=(11, sum(heights)), dpi=120, layout="constrained")
        rows = figure.subfigures(len(sections), 1, squeeze=False, height_ratios=heights)[:, 0]
        for row, (env, groups) in zip(rows, sections.items(), strict=True):
            _draw_row(row, groups)
            if is_standalone:
                row.suptitle(env)
                _add_legend(row, groups)
        figure.savefig(image, format=file_format, metadata={"Date": None} if file_format == "svg" else None)
    return image.getvalue()


def interpolate_curves(group: Group, x: str, y: str) -> tuple[Array, Array]:
    """Return the grid `[points]` of column `x`, and column `y` interpolated on it, `[runs, points]`.

    A finished run keeps its last value, so that one which reached its goal early still counts.
    """
    runs = [(run, np.array([(row[x], row[y]) for row in rows])) for run in group.runs if (rows := run.get_rows_with(y))]
    if not runs:
        return np.empty(0), np.empty((0, 0))
    grid = np.unique(np.concatenate([points[:, 0] for _, points in runs]))
    grid = grid[grid >= max(points[0, 0] for _, points in runs)]
    if len(grid) > MAX_POINTS:
        grid = np.linspace(grid[0], grid[-1], MAX_POINTS)
    curves = [np.interp(grid, xy[:, 0], xy[:, 1], right=None if run.is_finished else np.nan) for run, xy in runs]
    return grid, np.array(curves)


def _draw_row(row: SubFigure, groups: Sequence[Group]) -> None:
    by_steps, by_time = row.subplots(1, 2, sharey=True)
    column, max_seconds = select_metric(groups), max(run.seconds for group in groups for run in group.runs)
    unit = next((name for name, seconds in TIME_UNITS.items() if max_seconds > 3 * seconds), "seconds")
    _draw_curves(by_steps, groups, STEP, column, 1)
    _draw_curves(by_time, groups, SECONDS, column, TIME_UNITS[unit])
    by_steps.set(xlabel="environment steps", ylabel=f"{'evaluation' if column == EVAL_RETURN else 'training'} return")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"wall time in {unit}")


def _draw_curves(axes: Axes, groups: Sequence[Group], x: str, y: str, unit: int) -> None:
    for group, (dash, color) in zip(groups, cycle_styles(), strict=False):
        grid, curves = interpolate_curves(group, x, y)
        if len(grid):
            mean, low, high = compute_mean_band(curves)
            axes.plot(grid / unit, mean, color=color, linestyle=dash, marker="o" if len(grid) == 1 else "")
            if len(curves) > 1:
                axes.fill_between(grid / unit, low, high, color=color, alpha=0.18, linewidth=0)
    if not axes.lines:
        axes.text(0.5, 0.5, "No episode has ended yet.", ha="center", transform=axes.transAxes)
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _add_legend(row: SubFigure, groups: Sequence[Group]) -> None:
    shown = groups[:MAX_LEGEND_ENTRIES]
    lines = [
        Line2D([], [], color=color, linestyle=dash) for _, (dash, color) in zip(shown, cycle_styles(), strict=False)
    ]
    labels = [
        f"{textwrap.shorten(each.label, 60)}, {len(each.runs)} run{'s' * (len(each.runs) > 1)}"
        + TRUNCATED_MARK * each.is_truncated
        for each in shown
    ]
    title = f"The first {len(shown)} of {len(groups)} groups" if len(shown) < len(groups) else None
    columns = max(2, 120 // (max(map(len, labels)) + 8))
    row.legend(lines, labels, title=title, loc="outside lower center", ncols=columns, frameon=False)
