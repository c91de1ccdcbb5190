"""Sets a sweep's results beside Tables 15 to 17 of Olmo Hybrid (arXiv 2604.03444).

    hybrid-jax sweep --config=olmo_hybrid_paper --workdir=runs/paper
    python experiments/olmo_hybrid.py --workdir=runs/paper

Prints the tables as Markdown, and draws both in `olmo_hybrid.png` in the work folder. Any sweep
with the same task and model names will do.
"""

import pandas as pd

from hybrid_jax import ConfigError
from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_DIFFICULTIES = (4, 8, 16, 32, 64, 128)
_SOLVED = (1, 1, 1, 1, 1, 1)
# Each row is the best run of the paper's sweep, scored on 256 examples; rounded to 3 places.
_PUBLISHED: dict[str, dict[str, tuple[float, ...]]] = {
    "state_tracking": {
        "transformer": (0.512, 0.277, 0.172, 0.230, 0.199, 0.230),
        "gated_deltanet": _SOLVED,
        "gated_deltanet_no_negative_eigenvalues": (1, 1, 0.973, 0.645, 0.215, 0.223),
        "hybrid": _SOLVED,
        "hybrid_no_negative_eigenvalues": (1, 1, 1, 1, 0.961, 0.363),
    },
    "recall": {
        "transformer": (1, 1, 1, 1, 1, 0.965),
        "gated_deltanet": (1, 1, 1, 1, 0.832, 0.676),
        "gated_deltanet_no_negative_eigenvalues": (1, 1, 1, 1, 0.801, 0.672),
        "hybrid": _SOLVED,
        "hybrid_no_negative_eigenvalues": _SOLVED,
    },
    "state_based_recall": {
        "transformer": (0.820, 0.75, 0.738, 0.738, 0.629, 0.543),
        "gated_deltanet": (1, 1, 1, 1, 0.781, 0.637),
        "gated_deltanet_no_negative_eigenvalues": (0.769, 0.992, 0.855, 0.645, 0.598, 0.574),
        "hybrid": _SOLVED,
        "hybrid_no_negative_eigenvalues": (0.859, 0.992, 0.9375, 0.6875, 0.613, 0.570),
    },
}


def published() -> pd.DataFrame:
    rows = [
        (task, model, *point)
        for task, models in _PUBLISHED.items()
        for model, scores in models.items()
        for point in zip(_DIFFICULTIES, scores, strict=True)
    ]
    return pd.DataFrame(rows, columns=["task", "model", "difficulty", "accuracy"])


def tables(results: Results) -> str:
    """Each entry is our mean test accuracy at the selected setting, and the paper's."""
    selected = results.rows[results.rows.selected]
    keys = ["task", "model", "difficulty"]
    ours = selected.groupby([*keys, "parameters"], sort=False).accuracy.mean().reset_index()
    both = ours.merge(published(), on=keys, suffixes=("", "_paper"))
    if both.empty:
        raise ConfigError("The sweep has none of the paper's tasks and models.")
    lines = []
    for task, own in both.groupby("task", sort=False):
        levels = selected[selected.task == task].groupby("difficulty").baseline.first()
        levels = levels[levels.index.isin(_DIFFICULTIES)]
        rows = [[f"{task}: ours (paper)", *map(str, levels.index)], ["---"] * (len(levels) + 1)]
        for (model, _), scores in own.sort_values("difficulty", kind="stable").groupby(
            ["model", "parameters"], sort=False
        ):
            pairs = zip(scores.accuracy, scores.accuracy_paper, strict=True)
            rows.append([model, *(f"{mine:.2f} ({theirs:.2f})" for mine, theirs in pairs)])
        rows.append(["best shortcut", *(f"{score:.2f}" for score in levels)])
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def compare(results: Results) -> tuple[list[str], bytes]:
    return [tables(results)], plots.accuracy(results, published())


if __name__ == "__main__":
    study.run("olmo_hybrid", compare)
