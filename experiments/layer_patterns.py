"""Draws a `layer_patterns` sweep beside the hybrid of Olmo Hybrid (arXiv 2604.03444, table 17)."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

# The paper trains this one pattern, and proves that either order can solve the task.
_PUBLISHED: study.Published = {"paper": {"one_alternation": dict.fromkeys((4, 8, 16, 32), 1)}}


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.rows, "state_based_recall")
    figure = plots.accuracy_against(rows, "difficulty", study.points(_PUBLISHED))
    return [study.table(rows, "difficulty")], figure


if __name__ == "__main__":
    study.run("layer_patterns", compare)
