"""Plots of what trained models do on one test example: eigenvalues, and attention."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import matplotlib
import numpy as np
from etils import epath
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure

from hybrid_jax import tasks, theory
from hybrid_jax.model import HybridLM
from hybrid_jax.options import ConfigError
from hybrid_jax.report.results import Results, matching
from hybrid_jax.storage import write_atomically
from hybrid_jax.sweep import stored
from hybrid_jax.sweep.config import SweepConfig
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.sweep.plan import plan
from hybrid_jax.tasks.olmo_hybrid import ProgramTask
from hybrid_jax.training import data

MAX_TOKENS = 128
_MOST_NAMES, _MOST_COLUMNS = 64, 4
_TITLE_CHARACTERS_PER_INCH = 10
_DECIMALS = 2  # Closer dots would only cover each other.


def inspect_sweep(
    workdir: epath.PathLike,
    *,
    task: str | None = None,
    model: str | None = None,
    seed: int | None = None,
    difficulty: int | None = None,
    config: SweepConfig | None = None,
) -> Iterator[tuple[str, epath.Path]]:
    """Plots one selected run of each cell into the folder, and yields each title and path.

    Args:
      workdir: the sweep's folder.
      task: only this one.
      model: only this one.
      seed: the lowest by default.
      difficulty: of the example; by default the easiest tested.
      config: the sweep's own, if its task reads a file or it defines a class.
    """
    folder = SweepFolder(workdir)
    results = Results.read(folder)
    runs = matching(results.runs[results.runs.selected], task=task, model=model, seed=seed)
    planned = {job.cell.id: job.cell for job in plan(config)} if config else {}
    for run in runs.sort_values("seed", kind="stable").drop_duplicates("cell").itertuples():
        title = f"{run.task} / {results.names[run.cell]}, seed {run.seed}"
        cell = planned.get(run.cell) or stored.cell_of(run.cell, results.definitions[run.cell])
        if cell is None:
            raise ConfigError(f"{title} has its own task or mixer. Give the sweep's --config too.")
        own, level = cell.task, difficulty or min(cell.task.test_difficulties)
        if level > (hardest := max(own.test_difficulties)):
            raise ConfigError(f"{run.task} was tested up to difficulty {hardest}; got {level}.")
        tokens = data.examples(own, run.seed, data.Split.TEST, 0, level, 1).tokens[0, :MAX_TOKENS]
        trained = stored.trained_model(folder, cell.model, run.run)
        names = _token_names(own, tokens)
        caption = f"{title}: {len(tokens)} tokens at difficulty {level}"
        for kind, image in plot_inside(trained, tokens, names, caption).items():
            path = folder.path / "cells" / run.cell / f"{kind}_{run.seed}.png"
            write_atomically(path, image)
            yield title, path


def plot_inside(
    model: HybridLM, tokens: np.ndarray, names: Sequence[str] = (), title: str = ""
) -> dict[str, bytes]:
    """PNG images of one row: `eigenvalues` and `attention`, each if the model has such layers."""
    insides, names = theory.look_inside(model, tokens), names or [str(x) for x in tokens]
    layers = [f"layer {index}: {x.name}" for index, x in enumerate(model.config.layers)]
    images = {}
    with matplotlib.rc_context({"text.parse_math": False}):  # Names are the user's text.
        for (kind, arrays), draw in zip(
            insides._asdict().items(), (_eigenvalues, _attention), strict=True
        ):
            if arrays:
                figure = draw({layers[index]: x for index, x in arrays.items()}, names)
                # Matplotlib's own wrapping parses text between dollar signs, whatever the setting.
                line_length = int(_TITLE_CHARACTERS_PER_INCH * figure.get_figwidth())
                figure.suptitle(textwrap.fill(title, line_length))
                figure.savefig(image := io.BytesIO(), format="png", dpi=110)
                images[kind] = image.getvalue()
    return images


def _token_names(task: tasks.Task, tokens: np.ndarray) -> list[str]:
    if isinstance(task, ProgramTask) and task.form == "compact":
        statements = task.render(tokens, np.zeros_like(tokens)).splitlines()
        return [line.partition(" ==")[0] for line in statements]
    symbols = task.algebra.automaton.alphabet if isinstance(task, tasks.WordProblem) else ()
    symbols = getattr(task, "symbols", symbols)
    return [str(symbols[token] if token < len(symbols) else token) for token in tokens]


def _eigenvalues(layers: Mapping[str, np.ndarray], names: Sequence[str]) -> Figure:
    """A column of dots for each token."""
    size = max(7, 2 + 0.16 * min(len(names), _MOST_NAMES)), 1.4 + 2.2 * len(layers)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(layers), sharex=True, squeeze=False)[:, 0]
    for axes, (title, values) in zip(panels, layers.items(), strict=True):
        distinct = [np.unique(row.round(_DECIMALS)) for row in values]
        shown = np.concatenate(distinct)
        positions = np.repeat(np.arange(len(values)), [len(row) for row in distinct])
        dots = axes.scatter(
            positions,
            shown.real,
            14,
            np.abs(shown.imag),
            cmap="copper",
            vmin=0,
            vmax=1,
            alpha=0.6,
            lw=0,
        )
        for level in (-1, 0, 1):
            axes.axhline(level, color="0.85", lw=0.8, zorder=0)
        axes.set(title=title, ylabel="eigenvalue, real part")
    _name_tokens(panels[-1].xaxis, names, "token")
    if any(values.imag.round(_DECIMALS).any() for values in layers.values()):
        figure.colorbar(dots, ax=panels, label="size of the imaginary part", aspect=30)
    return figure


def _attention(layers: Mapping[str, np.ndarray], names: Sequence[str]) -> Figure:
    columns = min(_MOST_COLUMNS, max(map(len, layers.values())))
    maps = {
        f"{title}, head {head}": x
        for title, heads in layers.items()
        for head, x in enumerate(heads)
    }
    rows, side = -(-len(maps) // columns), 3.5 + 0.07 * min(len(names), _MOST_NAMES)
    figure = Figure(figsize=(side * columns + 1, side * rows + 0.3), layout="constrained")
    for index, (title, weights) in enumerate(maps.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=title)
        image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        _name_tokens(axes.xaxis, names, "key")
        _name_tokens(axes.yaxis, names, "query")
    figure.colorbar(image, ax=figure.axes, label="weight", aspect=30, shrink=0.8)
    return figure


def _name_tokens(axis: Axis, names: Sequence[str], role: str) -> None:
    if len(names) > _MOST_NAMES:
        axis.set_label_text(f"position of the {role}")
        return
    upright = isinstance(axis, YAxis) or max(map(len, names)) == 1
    axis.set_ticks(range(len(names)), names, fontsize=8, rotation=0 if upright else 90)
    axis.set_label_text(role)
