"""Draws a `decoding_recall` sweep's accuracy against parameters, as in arXiv 2603.08859."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_PUBLISHED = "Published, with 32 words: only the hybrid passes 0.5, and pure models stay under 0.4."


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.hardest, "decoding_recall")
    figure = plots.accuracy_against(rows, "parameters", caption=_PUBLISHED)
    tables = [study.table(own, "width", task) for task, own in rows.groupby("task", sort=False)]
    return [*tables, _PUBLISHED], figure


if __name__ == "__main__":
    study.run("decoding_recall", compare)
