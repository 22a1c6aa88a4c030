"""Plots return against wall time, with a panel for each job and a line for each run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter
from whole_runs import RunResult

COLORS = {"zoo": "#e6550d", "sbx-our-settings": "#31a354", "rl-zoo3-sbx": "#3182bd", "rl-zoo3": "#756bb1"}
COLUMN_COUNT = 3


def draw_curves(path: Path, results: Mapping[str, Mapping[str, Sequence[RunResult]]]) -> None:
    row_count = len(results) // COLUMN_COUNT + 1  # With room for the legend.
    figure = Figure(figsize=(4 * COLUMN_COUNT, 3 * row_count), dpi=90, layout="constrained")
    handles = {}
    for index, (title, tools) in enumerate(results.items(), 1):
        axes = figure.add_subplot(
            row_count, COLUMN_COUNT, index, title=title, xlabel="seconds", ylabel="return", xscale="log"
        )
        for tool, runs in tools.items():
            for run in runs:
                seconds, returns = np.transpose(run.episodes)
                window = max(len(returns) // 20, 4)
                smoothed = np.convolve(returns, np.ones(window) / window, "valid")
                axes.plot(seconds[window - 1 :], smoothed, color=COLORS[tool], linewidth=1)
                (handles[tool],) = axes.plot(run.seconds, run.score, "o", color=COLORS[tool])
        limits = axes.get_xlim()
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.set(xticks=[1, 3, 10, 30, 100, 300, 1000], xlim=limits)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    legend = figure.add_subplot(row_count, COLUMN_COUNT, len(results) + 1)
    legend_title = "Lines: training episodes, smoothed\nDots: the final agent, at exit"
    legend.legend(handles.values(), handles, title=legend_title, loc="center", frameon=False)
    legend.set_axis_off()
    figure.savefig(path)
