"""Graded answers as tables and a figure: horizons, failures, and delegation."""

import math
import typing
from collections.abc import Iterator

import numpy as np
import pandas as pd
from etils import epath
from matplotlib.axes import Axes

from hybrid_jax.horizon import fitting
from hybrid_jax.horizon.grading import Outcome
from hybrid_jax.report import plots, study, writing
from hybrid_jax.storage import write_atomically

LINE = ["task", "model"]  # What one curve is drawn for.

type Fits = dict[tuple[str, str], dict[fitting.Curve, fitting.Fit]]


def write(grades: pd.DataFrame, folder: epath.Path, *remarks: str) -> str:
    """Writes `horizon.csv`, `.md` and `.png`, and returns the Markdown.

    `grades` has a row for each answer: task, model, seed, depth, chance, and the fields of `Grade`.
    """
    grades = grades.assign(right=grades.outcome == "right")
    curves = typing.get_args(fitting.Curve)
    fits: Fits = {
        line: {curve: fit(own, curve) for curve in curves}
        for line, own in grades.groupby(LINE, sort=False)
        if can_fit(own)
    }
    accuracy = grades.pivot_table("right", LINE, "depth", sort=False).sort_index(axis=1)
    parts = [
        _table("Accuracy by depth", accuracy.map("{:.2f}".format, na_action="ignore").fillna("")),
        _table("Horizon", _by_line(dict(_horizons(grades, fits)))) if fits else _NO_FIT,
        _table("Answers", _by_line(dict(_answers(grades)))),
    ]
    text = "\n\n".join([*parts, *remarks]) + "\n"
    write_atomically(folder / "horizon.csv", writing.as_csv(grades).encode())
    write_atomically(folder / "horizon.md", text.encode())
    write_atomically(folder / "horizon.png", _figure(grades, fits))
    return text


_NO_FIT = "A horizon needs answers at two depths or more, and a chance level below 0.5."


def can_fit(grades: pd.DataFrame) -> bool:
    return bool(grades.depth.nunique() > 1 and grades.chance.max() < 0.5)


def fit(grades: pd.DataFrame, curve: fitting.Curve = "growing") -> fitting.Fit:
    counts = (grades.outcome == "right").groupby(grades.depth).agg(["sum", "size"])
    arrays = counts.index, counts["sum"], counts["size"]
    return fitting.fit(*arrays, curve, chance=grades.chance.max(), resamples=0)


def depth_text(depth: float) -> str:
    if depth < 1:
        return "under 1"
    return "not reached" if depth == math.inf else f"{depth:.1f}"


def _horizons(grades: pd.DataFrame, fits: Fits) -> Iterator[tuple[tuple[str, str], dict[str, str]]]:
    for line, own in grades.groupby(LINE, sort=False):
        if line not in fits:
            continue
        growing, least = fits[line]["growing"], min(x.aic for x in fits[line].values())
        row = {"horizon": depth_text(growing.horizon)}
        row["95% interval"] = " to ".join(dict.fromkeys(map(depth_text, growing.interval)))
        if own.seed.nunique() > 1:
            by_seed = (depth_text(fit(x).horizon) for _, x in own.groupby("seed"))
            row["by seed"] = ", ".join(by_seed)
        crossings = (depth_text(x.curve_horizon) for x in fits[line].values())
        row["fitted: growing, constant, linear"] = ", ".join(crossings)
        # If even one step is too many, the data do not fix these.
        rates = "{:.2g}, {:.2g}".format(*growing.parameters) if growing.curve_horizon >= 1 else ""
        row["base error, growth a step"] = rates
        row["R²"] = "" if math.isnan(growing.r_squared) else f"{growing.r_squared:.2f}"
        gaps = (f"{x.aic - least:.0f}" for x in fits[line].values())
        yield line, row | {"ΔAIC: growing, constant, linear": ", ".join(gaps)}


def _answers(grades: pd.DataFrame) -> Iterator[tuple[tuple[str, str], dict[str, str]]]:
    for line, own in grades.groupby(LINE, sort=False):
        row = {x: f"{(own.outcome == x).sum():,}" for x in typing.get_args(Outcome)}
        measures = own[["first_error", "jaccard", "precision", "recall"]].astype(float)
        row["median first error"] = f"{measures.pop('first_error').dropna().median():g}"
        row |= measures.mean().map("{:.2f}".format).to_dict()
        yield line, {name: "" if x == "nan" else x for name, x in row.items()}


def _by_line(rows: dict[tuple[str, str], dict[str, str]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").fillna("")


def _table(title: str, entries: pd.DataFrame) -> str:
    return study.markdown(entries.set_axis([", ".join(line) for line in entries.index]), title)


def _figure(grades: pd.DataFrame, fits: Fits) -> bytes:
    def draw(axes: Axes, rows: pd.DataFrame, style: plots.Style) -> None:
        points, colour = rows.groupby("depth").right.mean(), style["color"]
        axes.plot(points, linestyle="none", markerfacecolor="none", **style)
        if curves := fits.get((rows.task.iloc[0], rows.model.iloc[0])):
            depths = np.linspace(0, points.index.max(), 200)
            best = min(curves.values(), key=lambda x: x.aic)
            axes.plot(depths, best.accuracy(depths), color=colour, linewidth=1.2)
            if best.horizon < math.inf:
                axes.axvline(best.horizon, ymax=0.5 / 1.03, color=colour, linestyle="--")

    def finish(axes: Axes, rows: pd.DataFrame) -> None:
        axes.axhline(rows.chance.max(), **guides["chance"])
        axes.locator_params("x", integer=True, nbins=8)
        axes.set(ylim=(0, 1.03), xlim=(0, None), xlabel="depth", ylabel="accuracy")

    guides: dict[str, plots.Style] = {
        "best-fitting curve": {"color": "0.25", "linewidth": 1.2},
        "measured horizon": {"color": "0.25", "linestyle": "--"},
        "chance": {"color": "0.55", "linestyle": ":"},
    }
    return plots.panels(plots.model_names(grades), grades, draw, finish, guides)
