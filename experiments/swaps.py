"""Draws a `swaps` sweep, with Olmo Hybrid's scores on the Python form (arXiv 2604.03444)."""

import olmo_hybrid

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results


def compare(results: Results) -> tuple[list[str], bytes]:
    rows = study.of_task(results.rows, "word_problem", "chess", "state_tracking", "entity_tracking")
    forms = rows.rename(columns={"difficulty": "swaps"}).groupby("task", sort=False)
    tables = [study.table(own, "swaps", task) for task, own in forms]
    published = olmo_hybrid.published().merge(
        rows[["task", "model", "difficulty"]].drop_duplicates()
    )
    if not published.empty:
        quoted = published.assign(source="published", x=published.difficulty)
        tables.append(study.published_table(quoted, "state_tracking, by swaps"))
    return tables, plots.accuracy(results, published)


if __name__ == "__main__":
    study.run("swaps", compare)
