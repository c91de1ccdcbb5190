"""Draws a `selective_copy` sweep's accuracy against parameters, beside arXiv 2603.08859."""

from hybrid_jax.report import study
from hybrid_jax.report.results import Results

# The paper's sizes are approximate. All figures are from a third party's audit and rerun of it.
_PUBLISHED: study.Published = {
    "paper": {
        "transformer": {2000: 0.352, 12000: 0.923},
        "mamba": {2000: 0.305, 12000: 0.931},
        "hybrid_ssm_first": {2000: 0.999},
        "hybrid_attention_first": {2000: 0.433},
    },
    "rerun": {
        "transformer": {10608: 0.846},
        "mamba": {13488: 0.866},
        "hybrid_ssm_first": {2192: 0.99999},
    },
}


def compare(results: Results) -> tuple[list[str], bytes]:
    return study.against_size(study.of_task(results.hardest, "selective_copy"), _PUBLISHED, 0.9)


if __name__ == "__main__":
    study.run("selective_copy", compare)
