"""Draws a `multi_key_recall` sweep's accuracy against parameters, beside arXiv 2603.08859."""

from hybrid_jax.report import study
from hybrid_jax.report.results import Results

# The paper's sizes are approximate. All figures are from a third party's audit and rerun of it.
_PUBLISHED: study.Published = {
    "paper": {
        "transformer": {1000: 0.124, 2000: 0.159, 6000: 0.230, 12000: 0.668},
        "hybrid_ssm_first": {1000: 0.144, 2000: 0.512, 6000: 0.990, 12000: 0.989},
    },
    "rerun": {"transformer": {7100: 0.752}, "hybrid_ssm_first": {3684: 0.673}},
}


def compare(results: Results) -> tuple[list[str], bytes]:
    return study.against_size(study.of_task(results.hardest, "multi_key_recall"), _PUBLISHED, 0.6)


if __name__ == "__main__":
    study.run("multi_key_recall", compare)
