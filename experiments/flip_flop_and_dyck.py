"""Draws a `flip_flop_and_dyck` sweep's accuracy by length, beside arXiv 2405.17394."""

from hybrid_jax.report import study
from hybrid_jax.report.results import Results

# From the authors' result files. On Dyck, each is the mean over their widths, 20 to 100.
_PUBLISHED: study.PublishedBins = {
    "flip_flop": {"mamba_1_layer": (1,)},
    "flip_flop_sparse": {"mamba_1_layer": (1,)},
    "bounded_dyck": {"mamba_1_layer": (0.773, 0.748), "mamba_2_layers": (0.997, 0.984)},
}
_CAPTION = (
    "Published: flip-flop trained and tested at 512, and Dyck trained to 700 and tested to 1,400."
)


def compare(results: Results) -> tuple[list[str], bytes]:
    return study.by_bin(study.of_task(results.rows, *_PUBLISHED), _PUBLISHED, _CAPTION)


if __name__ == "__main__":
    study.run("flip_flop_and_dyck", compare)
