"""Draws a `distribution_shift` sweep against the training share, beside arXiv 2603.08859."""

from hybrid_jax.report import plots, study
from hybrid_jax.report.results import Results

# From a third party's audit. At 0.1, 0.3, 0.5 and 0.8 it says only that the hybrid is best.
_PUBLISHED: study.Published = {
    "paper": {
        "transformer": {0.05: 0.47},
        "mamba": {0.9: 0.86},
        "hybrid_ssm_first": {0.05: 0.47, 0.9: 0.80},
    }
}


def compare(results: Results) -> tuple[list[str], bytes]:
    rows, published = study.of_task(results.hardest, "bits_"), study.points(_PUBLISHED)
    shares = [results.definitions[cell]["task"]["bit_share"] for cell in rows.cell]
    rows, x = rows.assign(training_share=shares, task="decoding_recall"), "training_share"
    tables = [study.table(rows, x), study.published_table(published, x)]
    return tables, plots.accuracy_against(rows, x, published, scale="linear")


if __name__ == "__main__":
    study.run("distribution_shift", compare)
