"""Draws a `copy_windows` sweep's accuracy against state, beside what each window allows."""

import numpy as np
import pandas as pd

from hybrid_jax import tasks
from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results


def ceiling(task: tasks.SelectiveCopy, length: int, reach: int) -> float:
    """The score of a solver that sees `reach` tokens, and takes the shortcut without a number."""
    tokens, labels, _ = task.sample(np.random.default_rng(0), 4096, length, training=False)
    numbers = (tokens >= task.words).cumsum(axis=1)
    in_reach = numbers > np.pad(numbers, [(0, 0), (reach, 0)])[:, :length]
    in_reach &= task.sources(tokens) > np.arange(length) - reach
    scored = labels != tasks.NO_LABEL
    *_, guesses = task.shortcuts(tokens)
    right, kept = in_reach | (guesses == labels), scored.any(axis=1)
    return float(right[kept].mean(axis=1, where=scored[kept]).mean())


def compare(results: Results) -> tuple[list[str], bytes]:
    rows, limits, lines = study.of_task(results.hardest, "selective_copy"), {}, []
    for cell, own in rows.groupby("cell", sort=False):
        first, definition = own.iloc[0], results.definitions[cell]
        layers = definition["model"]["layers"]
        windows = [layer.get("window") for layer in layers]
        size = f"window {max(filter(None, windows))}" if any(windows) else ""
        if all(windows):
            task = tasks.SelectiveCopy(number_share=definition["task"]["number_share"])
            reach = sum(windows) - len(windows) + 1
            limits[first.state_bytes] = ceiling(task, first.difficulty, reach)
        lines.append(
            {
                "model": f"{first.model}, {size or f'state {layers[0].get("state_size")}'}",
                "state bytes": f"{first.state_bytes:,}",
                "accuracy": study.spread(own.accuracy),
                "window's ceiling": f"{limits[first.state_bytes]:.2f}" if all(windows) else "",
            }
        )
    ceilings = study.points({"window's ceiling": {"transformer": limits}})
    table = study.markdown(pd.DataFrame(lines).set_index("model"), "model")
    return [table], plots.accuracy_against(rows, "state_bytes", ceilings)


if __name__ == "__main__":
    study.run("copy_windows", compare)
