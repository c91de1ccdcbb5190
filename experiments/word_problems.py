"""Draws a `word_problems` sweep's least depth against length, as in arXiv 2404.08819."""

import pandas as pd

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_THRESHOLD = 0.9
# The paper has a figure, and no table.
_PUBLISHED = (
    "Published: one layer of RNN or IDS4 suffices to length 20.\n"
    "On A5 and A4×Z5, the others need more as length grows, and the transformer the most."
)


def least_depths(rows: pd.DataFrame) -> pd.DataFrame:
    """By group, model and length: the fewest layers whose mean passes the threshold, or NaN."""
    keys = ["task", "model", "length"]
    means = rows.groupby([*keys, "depth"], sort=False).accuracy.mean().reset_index()
    passed = means.assign(depth=means.depth.where(means.accuracy > _THRESHOLD))
    return passed.groupby(keys, sort=False).depth.min().reset_index()


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.rows, "Z", "A", "S", "word_problem")
    definitions = [results.definitions[cell] for cell in rows.cell]
    rows = rows.assign(
        task=[x["task"]["group"] for x in definitions],
        depth=[len(x["model"]["layers"]) for x in definitions],
        length=rows.difficulty,
    )
    stacks = rows.assign(model=rows.model + " × " + rows.depth.astype(str))
    tables = [
        study.table(own, "length", group) for group, own in stacks.groupby("task", sort=False)
    ]
    depths = least_depths(rows)
    fewest = depths.assign(row=depths.task + ", " + depths.model).set_index(["row", "length"]).depth
    entries = fewest.map("{:g}".format).replace("nan", "–").unstack(fill_value="", sort=False)
    texts = [*tables, study.markdown(entries, "fewest layers, by length"), _PUBLISHED]
    return texts, plots.least_depth(depths, sorted(set(rows.depth)), _PUBLISHED)


if __name__ == "__main__":
    study.run("word_problems", compare)
