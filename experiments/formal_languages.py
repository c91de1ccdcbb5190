"""Draws a `formal_languages` sweep's accuracy by bin of lengths, beside arXiv 2405.17394."""

from hybrid_jax.report import study
from hybrid_jax.report.results import Results

_MODELS = ("transformer", "mamba_1_layer", "mamba", "mamba_3_layers")
# Percentages of strings, by model and bin, from the authors' result files.
_PUBLISHED: dict[str, tuple[tuple[float, ...], ...]] = {
    "tomita_1": ((100, 100), (100, 100), (100, 100), (100, 100)),
    "tomita_2": ((100, 100), (100, 100), (100, 100), (100, 100)),
    "tomita_7": ((100, 100), (100, 100), (100, 100), (100, 100)),
    "abcde": ((100, 100), (100, 100), (100, 100), (100, 100)),
    "ab_d_bc": ((100, 100), (100, 100), (100, 100), (100, 100)),
    "tomita_4": ((100, 92.4), (100, 100), (100, 100), (100, 100)),
    "zero_then_twos": ((100, 68.7), (100, 100), (100, 100), (100, 100)),
    "d_2": ((74.6, 3.1), (100, 100), (100, 100), (100, 100)),
    "d_3": ((80.9, 8.5), (100, 100), (100, 100), (100, 100)),
    "d_4": ((90.2, 3.3), (100, 100), (100, 100), (100, 100)),
    "d_12": ((95.18, 1.5), (93.65, 93.35), (99.9, 95.55), (99.99, 99.85)),
    "parity": ((68.7, 0), (26.95, 0), (80.05, 4.15), (91.15, 16.7)),
    "aa_star": ((100, 0), (2.1, 0), (2.1, 0), (4.2, 0)),
    "aaaa_star": ((100, 0), (0, 0), (0, 0), (4, 0)),
    "abab_star": ((100, 2.5), (0, 0), (0, 0), (0, 0)),
    "tomita_3": ((75.4, 10.8), (25.99, 12.49), (36.88, 17.05), (60.85, 29.37)),
    "tomita_5": ((29.3, 0), (15.94, 0), (34.5, 0), (38.4, 0)),
    "tomita_6": ((88.8, 0), (7.2, 0), (37.8, 0), (54.56, 0.04)),
    "dyck_1": ((100, 100, 100), (100, 62.6, 13.91), (100, 49.1, 9.5), (100, 53.95, 10)),
    "shuffle_2": ((100, 100, 93), (100, 49.5, 2.3), (100, 61.5, 8.2), (100, 65.5, 9.7)),
    "shuffle_4": ((100, 100, 98.8), (100, 44.4, 4.3), (100, 63.8, 7.2), (100, 56.2, 7.8)),
    "shuffle_6": ((100, 99.9, 94), (100, 39.4, 3.4), (100, 61.2, 6.75), (100, 59.6, 9.85)),
    "boolean_3": ((100, 100, 99.8), (99.75, 65.7, 7.05), (99.95, 47.25, 2.3), (100, 73.45, 8.6)),
    "boolean_5": ((100, 99.8, 99), (99.9, 30.05, 7.6), (100, 80.2, 14.9), (99.25, 60.7, 6.25)),
    "anbn": ((100, 100, 100), (100, 4.1, 0), (100, 9.4, 0), (100, 21.3, 0)),
    "anbncn": ((100, 100, 100), (100, 0, 0), (100, 7.6, 0), (100, 5.1, 0)),
    "anbncndn": ((100, 100, 99.4), (100, 4.76, 0), (100, 0, 0), (100, 0, 0)),
}
_CAPTION = "The first bin has the training lengths. Published scores are on the paper's own bins."


def compare(results: Results) -> tuple[list[str], bytes]:
    published = {
        task: {model: [x / 100 for x in bins] for model, bins in zip(_MODELS, row, strict=True)}
        for task, row in _PUBLISHED.items()
    }
    return study.by_bin(study.of_task(results.rows, *published), published, _CAPTION)


if __name__ == "__main__":
    study.run("formal_languages", compare)
