"""The report's figures: a panel for each task, a colour for each model."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from hybrid_jax.report.results import MOST_SEEDS_SHOWN, Results

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names are the user's text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#332288")
_MARKERS = "osD^vP"
_PANELS_IN_A_ROW = 3
_GUIDES: dict[str, dict[str, Any]] = {
    "best shortcut": {"color": "0.25", "linestyle": "--", "linewidth": 1.2},
    "chance": {"color": "0.55", "linestyle": ":", "linewidth": 1.2},
}
_SOURCES: tuple[dict[str, Any], ...] = (
    {"linestyle": "-.", "marker": "x", "linewidth": 0.9},
    {"linestyle": "none", "marker": "*", "markersize": 9},
)

Style = dict[str, Any]


def accuracy(results: Results, published: pd.DataFrame | None = None) -> bytes:
    """`published` has task, model, difficulty and accuracy columns, and is drawn dash-dotted."""

    def draw(axes: Axes, rows: pd.DataFrame, style: Style) -> None:
        _mean_and_seeds(axes, rows, "difficulty", "accuracy", style)
        if published is not None:
            own = published.merge(rows[["task", "model"]].drop_duplicates())
            axes.plot(own.difficulty, own.accuracy, linestyle="-.", color=style["color"])

    def finish(axes: Axes, rows: pd.DataFrame) -> None:
        levels = rows.groupby("difficulty")[["baseline", "chance"]].first()
        axes.plot(levels.baseline, **_GUIDES["best shortcut"])
        axes.plot(levels.chance, **_GUIDES["chance"])
        _log_axis(axes, levels.index, "difficulty")
        axes.set(ylim=(0, 1.03), ylabel="test accuracy")

    guides = _GUIDES | ({} if published is None else {"published": {"linestyle": "-.", "c": "k"}})
    return panels(results.names, results.rows[results.rows.selected], draw, finish, guides)


def accuracy_against(
    rows: pd.DataFrame,
    x: str,
    published: pd.DataFrame | None = None,
    *,
    scale: str = "log",
    caption: str = "",
) -> bytes:
    """A line for each model's name, through its sizes or whatever else column `x` holds.

    `published` has source, model, x and accuracy columns.
    """
    quoted = pd.DataFrame(columns=["source", "model"]) if published is None else published
    sources = dict(zip(quoted.source.unique(), _SOURCES, strict=False))

    def draw(axes: Axes, rows: pd.DataFrame, style: Style) -> None:
        _mean_and_seeds(axes, rows, x, "accuracy", style)
        for source, own in quoted[quoted.model == rows.model.iloc[0]].groupby("source"):
            axes.plot(own.x, own.accuracy, color=style["color"], **sources[source])

    def finish(axes: Axes, rows: pd.DataFrame) -> None:
        axes.plot(rows.groupby(x).baseline.first(), **_GUIDES["best shortcut"])
        axes.set(xscale=scale, xlabel=x.replace("_", " "), ylim=(0, 1.03), ylabel="test accuracy")
        if scale == "log":
            low, high = axes.get_xlim()
            steps = (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 5, 7)
            axes.xaxis.set_major_locator(LogLocator(subs=steps))
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.minorticks_off()

    guides = {"best shortcut": _GUIDES["best shortcut"]}
    guides |= {source: style | {"color": "k"} for source, style in sources.items()}
    return panels(model_names(rows), rows, draw, finish, guides, caption)


def accuracy_by_bin(rows: pd.DataFrame, published: pd.DataFrame, caption: str = "") -> bytes:
    """A bar for each model and `bin`, which counts a task's tests from 0.

    `published` has task, model, bin and accuracy columns.
    """
    names = model_names(rows)
    width = 0.8 / len(names)
    shifts = dict(zip(names, width * (np.arange(len(names)) + 0.5) - 0.4, strict=True))
    mark: Style = {"linestyle": "none", "marker": "*", "markersize": 9, "c": "k", "mfc": "w"}

    def draw(axes: Axes, rows: pd.DataFrame, style: Style) -> None:
        means, shift = rows.groupby("bin").accuracy.mean(), shifts[rows.model.iloc[0]]
        # A bar starts below zero, so that a score of 0 shows.
        axes.bar(means.index + shift, means + 0.03, width, -0.03, color=style["color"], zorder=2)
        axes.scatter(rows.bin + shift, rows.accuracy, s=6, c="0.15", linewidths=0, zorder=3)
        own = published.merge(rows[["task", "model", "bin"]].drop_duplicates())
        axes.plot(own.bin + shift, own.accuracy, zorder=4, **mark)

    def finish(axes: Axes, rows: pd.DataFrame) -> None:
        levels = rows.groupby("bin")[["difficulty", "baseline"]].first()
        for at, score in levels.baseline.items():
            axes.plot([at - 0.45, at + 0.45], [score] * 2, **_GUIDES["best shortcut"])
        axes.set_xticks(levels.index, [f"{length:,}" for length in levels.difficulty])
        axes.set(xlabel="longest length", ylim=(-0.03, 1.05), ylabel="test accuracy")

    guides = {"best shortcut": _GUIDES["best shortcut"], "published": mark}
    return panels(names, rows, draw, finish, guides, caption)


def least_depth(depths: pd.DataFrame, tried: Sequence[int], caption: str = "") -> bytes:
    """`depths` has task, model, length and depth columns. A depth is NaN where none sufficed."""
    names, none = model_names(depths), max(tried) + 1
    # Models with equal depths stay visible.
    shifts = dict(zip(names, 0.07 * (np.arange(len(names)) - (len(names) - 1) / 2), strict=True))

    def draw(axes: Axes, rows: pd.DataFrame, style: Style) -> None:
        heights = rows.depth.fillna(none) + shifts[rows.model.iloc[0]]
        axes.plot(rows.length, heights, markersize=4, **style)

    def finish(axes: Axes, rows: pd.DataFrame) -> None:
        axes.set_yticks([*tried, none], [*map(str, tried), "none"])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="length", ylabel="fewest layers", ylim=(0.6, none + 0.4))

    return panels(names, depths, draw, finish, {}, caption)


def learning_curves(results: Results, column: str, label: str) -> bytes:
    """One line for each of the first few seeds of the selected setting."""

    def draw(axes: Axes, runs: pd.DataFrame, style: Style) -> None:
        curves = results.curves[results.curves.run.isin(runs.run[:MOST_SEEDS_SHOWN])]
        for _, curve in curves.groupby("run"):
            axes.plot(curve.step, curve[column], markevery=[-1], markersize=5, lw=1.1, **style)

    def finish(axes: Axes, runs: pd.DataFrame) -> None:
        axes.set(xlabel="step", ylabel=label)
        axes.set_ylim(0, 1.03 if column == "accuracy" else None)

    return panels(results.names, results.runs[results.runs.selected], draw, finish, {})


def rate_sensitivity(results: Results) -> bytes:
    """The other optimiser settings are held at their selected values."""
    held = results.runs[results.runs.selected][["cell", "weight_decay", "schedule"]]

    def draw(axes: Axes, runs: pd.DataFrame, style: Style) -> None:
        _mean_and_seeds(axes, runs, "learning_rate", "validation_accuracy", style)

    def finish(axes: Axes, runs: pd.DataFrame) -> None:
        _log_axis(axes, runs.learning_rate.unique(), "learning rate")
        axes.set(ylim=(0, 1.03), ylabel="validation accuracy")

    return panels(results.names, results.runs.merge(held.drop_duplicates()), draw, finish, {})


def panels(
    names: pd.Series,
    table: pd.DataFrame,
    draw: Callable[[Axes, pd.DataFrame, Style], None],
    finish: Callable[[Axes, pd.DataFrame], None],
    guides: dict[str, Style],
    caption: str = "",
) -> bytes:
    """`names` labels each series, and is indexed by the column that tells them apart."""
    styles = dict(zip(names.unique(), _styles(), strict=False))
    tasks = table.groupby("task", sort=False)
    rows = -(-len(tasks) // _PANELS_IN_A_ROW)
    columns = -(-len(tasks) // rows)
    legend = styles | guides
    with matplotlib.rc_context(_STYLE):
        size = (max(4 * columns, 7.5), 3.2 * rows + 0.25 * -(-len(legend) // 3))
        figure = Figure(figsize=size, layout="constrained")
        for index, (task, own) in enumerate(tasks):
            axes = figure.add_subplot(rows, columns, index + 1, title=task)
            axes.grid(axis="y", color="0.92")
            for key, part in own.groupby(names.index.name, sort=False):
                draw(axes, part, styles[names[key]])
            finish(axes, own)
        if caption:
            figure.suptitle(caption, fontsize="small")
        handles = [Line2D([], [], **style) for style in legend.values()]
        figure.legend(handles, list(legend), loc="outside lower center", ncols=3, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def model_names(rows: pd.DataFrame) -> pd.Series:
    return rows.drop_duplicates("model").set_index("model", drop=False).model


def _styles() -> Iterator[Style]:
    for colour, marker in zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)):
        yield {"color": colour, "marker": marker}


def _mean_and_seeds(axes: Axes, table: pd.DataFrame, x: str, y: str, style: Style) -> None:
    # Hollow markers, so that models with equal scores stay visible.
    axes.plot(table.groupby(x)[y].mean(), markerfacecolor="none", markersize=7, **style)
    if table.seed.nunique() > 1:
        axes.scatter(table[x], table[y], s=10, alpha=0.6, color=style["color"], linewidths=0)


def _log_axis(axes: Axes, ticks: Iterable[float], label: str) -> None:
    ticks = sorted(ticks)
    ticks = ticks[:: -(-len(ticks) // 8)]
    axes.set(xscale="log", xlabel=label)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
