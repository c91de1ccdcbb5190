"""Examples as a person reads them."""

from collections.abc import Sequence

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL

_LINE = 90


def aligned(
    tokens: np.ndarray, labels: np.ndarray, symbols: Sequence[str], label_names: Sequence[str] = ()
) -> str:
    """Each label stands under its token, and a dot where there is none."""
    pairs = [
        (symbols[token], "." if label == NO_LABEL else (label_names or symbols)[label])
        for token, label in zip(tokens, labels, strict=True)
    ]
    width = max(len(text) for pair in pairs for text in pair)
    count = max(1, _LINE // (width + 1))
    lines = []
    for start in range(0, len(pairs), count):
        rows = zip(*pairs[start : start + count], strict=True)
        for title, row in zip(("input", "label"), rows, strict=True):
            lines.append(f"{title}  {' '.join(text.ljust(width) for text in row)}".rstrip())
    return "\n".join(lines)
