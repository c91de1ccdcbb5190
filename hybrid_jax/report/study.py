"""What the scripts in `experiments/` share: our numbers beside published ones."""

import sys
from collections.abc import Callable, Mapping, Sequence

import pandas as pd
from absl import app, flags

from hybrid_jax.options import ConfigError
from hybrid_jax.report import plots
from hybrid_jax.report.results import Results
from hybrid_jax.storage import write_atomically
from hybrid_jax.sweep.folder import SweepFolder

Published = Mapping[str, Mapping[str, Mapping[float, float]]]  # By source, model and x.
PublishedBins = Mapping[str, Mapping[str, Sequence[float]]]  # By task, model and bin of lengths.


def run(name: str, compare: Callable[[Results], tuple[Sequence[str], bytes]]) -> None:
    """A script's main: prints the Markdown that `compare` makes, and saves its figure."""
    workdir = flags.DEFINE_string("workdir", None, "A sweep's folder.", required=True)

    def main(_: Sequence[str]) -> None:
        try:
            folder = SweepFolder(workdir.value)
            texts, figure = compare(Results.read(folder))
        except ConfigError as error:
            sys.exit(str(error))
        print(*texts, sep="\n\n")
        write_atomically(folder.path / f"{name}.png", figure)

    app.run(main)


def against_size(
    rows: pd.DataFrame, published: Published, threshold: float
) -> tuple[list[str], bytes]:
    """Accuracy by width, the least size to reach `threshold`, the published table, and a figure."""
    quoted = points(published)
    tables = [table(rows, "width"), smallest_to_reach(rows, threshold)]
    figure = plots.accuracy_against(rows, "parameters", quoted)
    return [*tables, published_table(quoted, "parameters")], figure


def by_bin(rows: pd.DataFrame, published: PublishedBins, caption: str) -> tuple[list[str], bytes]:
    """A table and a figure of each task's tests, with each model at its best size on validation."""
    scores = rows.groupby(["task", "model", "cell"]).validation_accuracy.mean()
    rows = rows[rows.cell.isin([cell for *_, cell in scores.groupby(["task", "model"]).idxmax()])]
    rows = rows.assign(bin=rows.groupby("task").difficulty.rank(method="dense").astype(int) - 1)
    lines = {}
    for task, own in rows.groupby("task", sort=False):
        for at, test in own.groupby("bin"):
            entries = test.groupby("model", sort=False).accuracy.agg(spread)
            for model, theirs in published.get(task, {}).items():
                if model in entries and at < len(theirs):
                    entries[model] += f" [{theirs[at]:.2f}]"
            entries["best shortcut"] = f"{test.baseline.iloc[0]:.2f}"
            lines[f"{task}, {test.difficulty.iloc[0]:,}"] = entries.to_dict()
    table = markdown(pd.DataFrame(lines.values(), list(lines)).fillna(""), "ours [published]")
    quoted = points(
        {x: {y: dict(enumerate(z)) for y, z in published[x].items()} for x in published}
    )
    quoted = quoted.rename(columns={"source": "task", "x": "bin"})
    return [table, caption], plots.accuracy_by_bin(rows, quoted, caption)


def of_task(rows: pd.DataFrame, *tasks: str) -> pd.DataFrame:
    """The selected runs' rows for the tasks whose names start with one of these."""
    own = rows[rows.selected & rows.task.str.startswith(tasks)]
    if own.empty:
        wanted = " or ".join(tasks)
        raise ConfigError(f"This study needs the task {wanted}; the sweep has {set(rows.task)}.")
    return own


def points(published: Published) -> pd.DataFrame:
    rows = [
        (source, model, *point)
        for source, models in published.items()
        for model, scores in models.items()
        for point in scores.items()
    ]
    return pd.DataFrame(rows, columns=["source", "model", "x", "accuracy"])


def table(rows: pd.DataFrame, x: str, title: str = "") -> str:
    """Mean test accuracy by model and `x`, with the worst and best seeds where they are apart."""
    entries = rows.groupby(["model", x], sort=False).accuracy.agg(spread).unstack(fill_value="")
    entries.loc["best shortcut"] = rows.groupby(x).baseline.first().map("{:.2f}".format)
    return markdown(entries.sort_index(axis=1), f"{title}, by {x}" if title else x)


def published_table(published: pd.DataFrame, x: str) -> str:
    rows = published.assign(model=published.model + ", " + published.source)
    entries = rows.set_index(["model", "x"]).accuracy.map("{:.2f}".format).unstack(fill_value="")
    return markdown(entries, x)


def smallest_to_reach(rows: pd.DataFrame, accuracy: float, x: str = "parameters") -> str:
    """For each model, the least `x` at which its mean is that accurate."""
    means = rows.groupby(["model", x], sort=False).accuracy.mean().reset_index()
    least, sizes = means[means.accuracy >= accuracy].groupby("model")[x].min(), {}
    for model, tried in means.groupby("model", sort=False)[x]:
        size = least.get(model, tried.max())
        ratio = f" ({size / least.min():.1f}×)" if len(least) else ""
        sizes[model] = f"{'' if model in least else 'over '}{size:,}{ratio}"
    return markdown(pd.Series(sizes, name=f"{x} to reach {accuracy}").to_frame(), "model")


def markdown(entries: pd.DataFrame, corner: str) -> str:
    head = [corner, *(x if isinstance(x, str) else f"{x:,g}" for x in entries)]
    lines = [head, ["---"] * len(head), *entries.itertuples()]
    return "\n".join(f"| {' | '.join(x.replace('|', r'\|') for x in line)} |" for line in lines)


def spread(scores: pd.Series) -> str:
    apart = bool(scores.max() - scores.min() > 0.05)
    return f"{scores.mean():.2f}" + apart * f" ({scores.min():.2f}–{scores.max():.2f})"
