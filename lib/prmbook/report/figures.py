"""Shared plots. A report's plots give each arm a row or a panel, so that long names need no legend."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import MaxNLocator

from prmbook.analysis.significance import CONCLUSIVE
from prmbook.report.page import Page

WIDTH = 6.6  # inches: still legible on a phone
LINE_HEIGHT = 0.18  # inches per line of a label
CONCLUSIVE_COLOR, INCONCLUSIVE_COLOR = "#0b5cad", "#767676"
DrawPanel = Callable[[Any, pd.DataFrame], object]


def _count_lines(labels: Sequence[str]) -> int:
    return max(label.count("\n") + 1 for label in labels)


def _plot_points(axes: Any, rows: pd.DataFrame, y_positions: np.ndarray, value: str) -> None:
    """Plot `rows[value]` with any intervals. If `rows` has verdicts, only conclusive ones get filled markers."""
    is_conclusive = rows.verdict.isin(CONCLUSIVE) if "verdict" in rows else pd.Series(True, rows.index)
    colours = np.where(is_conclusive, CONCLUSIVE_COLOR, INCONCLUSIVE_COLOR)
    if "low" in rows:
        axes.hlines(y_positions, rows.low.astype(float), rows.high.astype(float), colors=colours)
    x, fills = rows[value].astype(float), np.where(is_conclusive, CONCLUSIVE_COLOR, "white")
    axes.scatter(x, y_positions, s=32, facecolors=fills, edgecolors=colours, zorder=3, clip_on=False)


def plot_forest(
    page: Page,
    table: pd.DataFrame,
    row: str,
    value: str,
    x_label: str,
    panel: str | None = None,
    reference_line: float | None = None,
    limits: tuple[float, float] | None = None,
) -> None:
    """Plot the column `value` with its `low` to `high` interval: a line per `row`, and a subplot per `panel`."""
    names = list(table[row].unique())
    groups = list(table.groupby(panel, sort=False)) if panel else [("", table)]
    labels = [page.format_label(name, 32 if len(groups) == 1 else 28) for name in names]
    ncols = min(len(groups), 2)
    nrows = -(-len(groups) // ncols)
    height = nrows * (0.45 + 0.3 * bool(panel) + len(names) * (0.11 + LINE_HEIGHT * _count_lines(labels))) + 0.45
    size = WIDTH if ncols > 1 else WIDTH - 1, height
    figure, grid = plt.subplots(nrows, ncols, figsize=size, sharex=True, squeeze=False, layout="constrained")
    figure.get_layout_engine().set(wspace=0.08)  # type: ignore[union-attr, call-arg]
    for index, (axes, (title, rows)) in enumerate(zip(grid.flat, groups, strict=False)):
        _plot_points(axes, rows, rows[row].map(names.index).to_numpy(int), value)
        axes.set_yticks(range(len(names)), labels if index % ncols == 0 else [""] * len(names), fontsize=10)
        axes.set(ylim=(len(names) - 0.5, -0.5), title=page.format_label(title, 20))
        axes.xaxis.set_major_locator(MaxNLocator(4 if ncols > 1 else 5, steps=[1, 2, 2.5, 5, 10]))
        axes.tick_params(labelbottom=True, labelsize=10)
        if reference_line is not None:
            axes.axvline(reference_line, color="black", linewidth=1)
        if limits:
            axes.set_xlim(limits)
    for axes in grid.flat[len(groups) :]:
        axes.set_axis_off()
    figure.supxlabel(page.format_label(x_label, 60), fontsize=11)


def plot_panels(page: Page, table: pd.DataFrame, by: str, draw: DrawPanel, x: str, y: str, **settings: Any) -> None:
    """Plot a panel per value of the column `by`. `draw(axes, rows)` fills it, and `settings` go to `axes.set`."""
    groups = list(table.groupby(by, sort=False))
    ncols = 3 if len(groups) > 4 else min(len(groups), 2)
    nrows = -(-len(groups) // ncols)
    titles = [page.format_label(name, 66 // ncols) for name, _ in groups]
    size = WIDTH, 0.5 + nrows * (1.5 + 0.7 * (nrows == 1) + LINE_HEIGHT * _count_lines(titles))
    figure = plt.figure(figsize=size, layout="constrained")
    grid = figure.subplots(nrows, ncols, sharex=True, sharey=True, squeeze=False)
    for index, (axes, title, (_, rows)) in enumerate(zip(grid.flat, titles, groups, strict=False)):
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        draw(axes, rows)
        axes.set(**settings)
        axes.set_title(title, fontsize=9.5)
        axes.tick_params(labelsize=9, labelbottom=index + ncols >= len(groups))
    for axes in grid.flat[len(groups) :]:
        axes.set_axis_off()
    figure.supxlabel(page.format_label(x, 70), fontsize=11)
    figure.supylabel(page.format_label(y, 28 if nrows == 1 else 45), fontsize=11, ha="center")


def plot_band(axes: Any, rows: pd.DataFrame, x: str, y: str) -> None:
    """Plot `y` against `x`, with an interval band if `rows` has `low` and `high`."""
    axes.plot(rows[x], rows[y], "o-", color=CONCLUSIVE_COLOR, markersize=3.5)
    if "low" in rows:
        axes.fill_between(rows[x], rows.low, rows.high, color=CONCLUSIVE_COLOR, alpha=0.15, linewidth=0)


def plot_reference_line(axes: Any, x: Any, y: Any) -> None:
    axes.plot(x, y, "--", color=INCONCLUSIVE_COLOR, linewidth=1.2)


def plot_lines(table: pd.DataFrame, x: str, y: str) -> None:
    """Display a line for each column of `table` against its index. The figure is not saved."""
    _, axes = plt.subplots(figsize=(WIDTH, 3.2), layout="constrained")
    table.plot(ax=axes, xlabel=x, ylabel=y)
    plt.show()


def plot_histogram(table: pd.DataFrame, x: str, by: str, caveat: str = "") -> None:
    """Display a histogram of the column `x` for each value of `by`. The figure is not saved."""
    if len(table):
        _, axes = plt.subplots(figsize=(WIDTH, 3), layout="constrained")
        is_integer = pd.api.types.is_integer_dtype(table[x])
        sns.histplot(table, x=x, hue=by, element="step", bins=20, discrete=is_integer, ax=axes)
        axes.set_title(caveat, fontsize=8, color="dimgrey")
        plt.show()


def plot_strips(table: pd.DataFrame, x: str, row: str, by: str, x_label: str, reference_line: float) -> None:
    """Display a strip plot of the column `x`, coloured by the column `by`. The figure is not saved."""
    _, axes = plt.subplots(figsize=(WIDTH, 3), layout="constrained")
    sns.stripplot(table, x=x, y=row, hue=by, alpha=0.7, ax=axes)
    axes.axvline(reference_line, color="black", linestyle="--")
    axes.set(xlabel=x_label, ylabel="")
    plt.show()
