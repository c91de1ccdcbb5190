"""Draws a `boolean_formulas` sweep, which tries out corollary 3.1 of arXiv 2604.03444."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_PUBLISHED = "Published: a proof that padded hybrids can solve it, unlike either parent. No scores."


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.rows, "boolean_formula").rename(columns={"difficulty": "length"})
    tables = [study.table(own, "length", task) for task, own in rows.groupby("task", sort=False)]
    figure = plots.accuracy_against(rows, "length", scale="linear", caption=_PUBLISHED)
    return [*tables, _PUBLISHED], figure


if __name__ == "__main__":
    study.run("boolean_formulas", compare)
