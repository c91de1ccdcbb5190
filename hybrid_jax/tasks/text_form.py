"""Programs as Python text, with a token for each name, sign and digit."""

import string

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL
from hybrid_jax.tasks.programs import NO_QUERY, SWAPS, VARIABLES, Programs

_WORDS = ("", *string.digits, *VARIABLES, "bits", "assert ", " = ", " == ", ", ", "[", "]", "\n")
_PAD = 0
_ZERO = _WORDS.index("0")
_A = _WORDS.index("a")


class TextForm:
    """Training labels are the next tokens; a test example ends at its `==`."""

    vocab_size = label_count = len(_WORDS)
    token_factors = None

    def encode(self, programs: Programs, training: bool) -> tuple[np.ndarray, np.ndarray]:
        bits, values = programs.bits, programs.values
        # Every number gets room for the widest, and the gaps are closed afterwards.
        digits = len(str(bits.shape[1] - 1)) if bits.size else 1
        parts = []
        if bits.size:
            parts.append(_line("bits", " = ", "[", _listed(_number(bits, 1)), "]", "\n"))
        if values.size:
            names = np.broadcast_to(_A + np.arange(len(VARIABLES)), values.shape)[..., None]
            parts.append(_line(_listed(names), " = ", _listed(_number(values, digits)), "\n"))
        swaps, queries = _swap_lines(programs), _query_lines(programs, digits)
        longest = sum(x[0].size for x in (*parts, swaps, queries))
        width = max(swaps.shape[-1], queries.shape[-1])
        lines = (np.pad(x, [(0, 0), (0, 0), (0, width - x.shape[-1])]) for x in (swaps, queries))
        text = np.hstack([*parts, programs.in_order(*lines).reshape(len(bits), -1)])
        text = np.take_along_axis(text, np.argsort(text == _PAD, axis=1, kind="stable"), axis=1)

        # The input stops before the last answer, and the line break after it is dropped.
        last_answer = (text != _PAD).sum(axis=1, keepdims=True) - 2
        position = np.arange(longest - 2)
        tokens = np.where(position < last_answer, text[:, position], _PAD)
        scored = position < last_answer if training else position == last_answer - 1
        return tokens, np.where(scored, text[:, position + 1], NO_LABEL)

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        answer = labels[labels != NO_LABEL][-1]
        return "".join(_WORDS[token] for token in [*tokens, answer])


def _swap_lines(programs: Programs) -> np.ndarray:
    first, second = np.moveaxis(_A + np.array(SWAPS)[programs.swaps, :, None], 2, 0)
    return _line(first, ", ", second, " = ", second, ", ", first, "\n")


def _query_lines(programs: Programs, digits: int) -> np.ndarray:
    targets = programs.query_targets
    subject = _A + targets[..., None] if programs.values.size else _number(targets, digits)
    if programs.bits.size:
        subject = _line("bits", "[", subject, "]")
    queries = _line("assert ", subject, " == ", _number(programs.answers(), 1), "\n")
    return np.where(programs.query_times[..., None] == NO_QUERY, _PAD, queries)


def _line(*pieces: str | np.ndarray) -> np.ndarray:
    """Joins fixed words and `[..., tokens]` arrays along the last axis."""
    shape = next(piece.shape[:-1] for piece in pieces if not isinstance(piece, str))
    return np.concatenate(
        [np.full((*shape, 1), _WORDS.index(x)) if isinstance(x, str) else x for x in pieces], -1
    )


def _listed(items: np.ndarray) -> np.ndarray:
    """`[B, items, tokens]` joined by commas."""
    return _line(items, ", ").reshape(len(items), -1)[:, :-1]


def _number(values: np.ndarray, digits: int) -> np.ndarray:
    places = 10 ** np.arange(digits)[::-1]
    shown = (values[..., None] >= places) | (places == 1)
    return np.where(shown, _ZERO + values[..., None] // places % 10, _PAD)
