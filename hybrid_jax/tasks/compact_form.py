"""Programs with one token for each statement. A token is a kind and an index."""

import dataclasses

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL
from hybrid_jax.tasks.programs import NO_QUERY, SWAPS, VARIABLES, Programs

_PLAIN = (
    "",
    *("{0}, {1} = {1}, {0}".format(VARIABLES[i], VARIABLES[j]) for i, j in SWAPS),
    *(f"assert {name} == {{label}}" for name in VARIABLES),
    *(f"assert bits[{name}] == {{label}}" for name in VARIABLES),
)
_INDEXED = (
    "bits[{index}] = 0",
    "bits[{index}] = 1",
    *(f"{name} = {{index}}" for name in VARIABLES),
    "assert bits[{index}] == {label}",
)
_PAD = 0
_FIRST_SWAP = 1
_FIRST_VALUE_QUERY = _PLAIN.index("assert a == {label}")
_FIRST_POINTER_QUERY = _PLAIN.index("assert bits[a] == {label}")
_FIRST_ASSIGNMENT = _INDEXED.index("a = {index}")
_INDEX_QUERY = len(_INDEXED) - 1


@dataclasses.dataclass(frozen=True)
class CompactForm:
    """Bits and pointers share the embedding of an index, of which there are `indices`."""

    indices: int
    label_count = len(VARIABLES)

    @property
    def vocab_size(self) -> int:
        return len(_PLAIN) + len(_INDEXED) * self.indices

    @property
    def token_factors(self) -> tuple[tuple[int, ...], ...]:
        no_index = len(_PLAIN) + len(_INDEXED)
        plain = [(kind, no_index) for kind in range(len(_PLAIN))]
        indexed = [
            (len(_PLAIN) + kind, no_index + 1 + index)
            for index in range(self.indices)
            for kind in range(len(_INDEXED))
        ]
        return (*plain, *indexed)

    def encode(self, programs: Programs, training: bool) -> tuple[np.ndarray, np.ndarray]:
        bits, values, swaps, times, targets = programs
        if not values.size:
            queries = _token(_INDEX_QUERY, targets)
        else:
            queries = targets + (_FIRST_POINTER_QUERY if bits.size else _FIRST_VALUE_QUERY)
        asked = times != NO_QUERY
        body = programs.in_order(_FIRST_SWAP + swaps, np.where(asked, queries, _PAD))
        answers = np.where(asked, programs.answers(), NO_LABEL)

        bit_tokens = _token(bits, np.arange(bits.shape[1]))
        assignments = _token(_FIRST_ASSIGNMENT + np.arange(values.shape[1]), values)
        header = np.hstack([bit_tokens, assignments])
        labels = programs.in_order(np.full_like(swaps, NO_LABEL), answers)
        return np.hstack([header, body]), np.hstack([np.full_like(header, NO_LABEL), labels])

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        lines = []
        for token, label in zip(tokens, labels, strict=True):
            index, kind = divmod(token - len(_PLAIN), len(_INDEXED))
            template = _PLAIN[token] if index < 0 else _INDEXED[kind]
            lines.append(template.format(index=index, label=label))
        return "\n".join(filter(None, lines))


def _token(kind: np.ndarray | int, index: np.ndarray) -> np.ndarray:
    return len(_PLAIN) + index * len(_INDEXED) + kind
