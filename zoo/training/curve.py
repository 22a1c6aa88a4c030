"""A plot of a run's learning curve."""

from collections.abc import Sequence
from pathlib import Path

from zoo.storage.metrics import EVAL_RETURN, EVAL_TRUNCATED, RETURN, RETURN_LAST_100, STEP, Row
from zoo.utils.files import write_atomically

LINES = {
    RETURN: {"label": "training episodes", "color": "#9ecae1", "linewidth": 1},
    RETURN_LAST_100: {"label": "mean of the last 100", "color": "#3182bd", "linewidth": 1.5},
    EVAL_RETURN: {"label": "evaluation", "color": "#e6550d", "marker": "o", "markersize": 4},
}


def draw_curve(path: Path, title: str, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure  # Without pyplot, no window opens and no global state changes.
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(6.4, 3.6), dpi=100)
    axes = figure.add_axes((0.13, 0.14, 0.84, 0.77), xlabel="environment steps", ylabel="return")
    for column, style in LINES.items():
        if points := [(row[STEP], row[column]) for row in rows if column in row]:
            axes.plot(*zip(*points, strict=True))[0].set(**style)
    if truncated := [(row[STEP], row[EVAL_RETURN]) for row in rows if EVAL_TRUNCATED in row]:
        axes.plot(*zip(*truncated, strict=True), "kx", label="truncated evaluation")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if axes.lines:
        axes.legend(frameon=False)
    with write_atomically(path) as partial:
        figure.savefig(partial, format="png")
