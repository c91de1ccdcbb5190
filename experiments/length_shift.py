"""Draws a `length_shift` sweep's accuracy against length, as in arXiv 2603.08859."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

_PUBLISHED = "Published: the hybrid leads the transformer by about 0.02 when short, 0.10 when long."


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.rows, "decoding_recall").rename(columns={"difficulty": "length"})
    tables = [study.table(own, "length", task) for task, own in rows.groupby("task", sort=False)]
    return [*tables, _PUBLISHED], plots.accuracy_against(rows, "length", caption=_PUBLISHED)


if __name__ == "__main__":
    study.run("length_shift", compare)
