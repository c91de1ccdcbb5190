"""Draws a `needle` sweep's accuracy against parameters, as in arXiv 2603.08859."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_PUBLISHED = "Published: the SSM-first hybrid and Mamba approach 1, and the transformer stays low."


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.hardest, "needle")
    figure = plots.accuracy_against(rows, "parameters", caption=_PUBLISHED)
    return [study.table(rows, "width"), _PUBLISHED], figure


if __name__ == "__main__":
    study.run("needle", compare)
