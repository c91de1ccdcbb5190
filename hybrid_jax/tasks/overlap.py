"""Finds held-out text in a training stream, at any offset, with a rolling hash."""

from collections.abc import Iterator, Sequence

import numpy as np

_CHUNK_LENGTH = 2**20
_BASE = 0x9E3779B97F4A7C15  # Odd, and therefore invertible modulo 2**64.


def find_held_out_tokens(
    train: np.ndarray, held_out: Sequence[np.ndarray], separator: int, passage_length: int
) -> np.ndarray:
    """Returns a mask that is true for each token of `train` that repeats held-out text.

    A repeat is any `passage_length` consecutive tokens of a held-out stream, or a whole held-out
    document. A document below a third of that length may be a common phrase, so it counts only
    where it is also a whole training document.

    Args:
      train: tokens, with `separator` before, between and after the documents.
      held_out: the validation and test streams, in the same form.
      separator: the token between documents.
      passage_length: the shortest part of a document that counts as a repeat.
    """
    prefix_length, chunker = max(1, passage_length // 3), _Chunker(passage_length)
    passages, documents, prefixes, document_lengths = [], [], [], set[int]()
    for chunk in (chunk for stream in held_out for chunk in chunker.split(stream)):
        passages.append(chunk.hash_spans(chunk.list_starts(passage_length), passage_length))
        starts, lengths = chunk.list_documents(separator, passage_length)
        documents.append(chunk.hash_spans(starts, lengths))
        is_searched = lengths >= prefix_length
        prefixes.append(chunk.hash_spans(starts[is_searched], prefix_length))
        document_lengths.update(lengths[is_searched].tolist())
    known_passages, known_documents, known_prefixes = map(_HashSet, (passages, documents, prefixes))

    mask = np.zeros(len(train), bool)
    for chunk in chunker.split(train):
        searches: list[tuple[np.ndarray, np.ndarray | int, _HashSet]] = [
            (chunk.list_starts(passage_length), passage_length, known_passages),
            (*chunk.list_documents(separator, prefix_length), known_documents),
        ]
        if document_lengths:
            starts = chunk.list_starts(prefix_length)
            starts = starts[known_prefixes.contains(chunk.hash_spans(starts, prefix_length))]
            for length in document_lengths:
                searches.append(
                    (starts[starts + length <= len(chunk.tokens)], length, known_documents)
                )
        depth_changes = np.zeros(len(chunk.tokens) + 1, np.int32)
        for starts, span_lengths, known in searches:
            is_found = known.contains(chunk.hash_spans(starts, span_lengths))
            depth_changes[starts[is_found]] += 1
            depth_changes[(starts + span_lengths)[is_found]] -= 1
        mask[chunk.offset : chunk.offset + len(chunk.tokens)] |= depth_changes.cumsum()[:-1] > 0
    return mask & (train != separator)


class _Chunk:
    """A part of a stream, with the prefix sums that hash any span of it in constant time."""

    def __init__(self, offset: int, tokens: np.ndarray, powers: np.ndarray) -> None:
        self.offset, self.tokens, self._inverse_powers = offset, tokens, powers[1]
        terms = (tokens.astype(np.uint64) + 1) * powers[0, : len(tokens)]
        self._sums = np.cumulative_sum(terms, include_initial=True)

    def hash_spans(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverse_powers[starts]

    def list_starts(self, length: int) -> np.ndarray:
        return np.arange(len(self.tokens) - length + 1)

    def list_documents(self, separator: int, length_limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and lengths of the documents that are shorter than the limit."""
        boundaries = np.flatnonzero(self.tokens == separator)
        starts, lengths = boundaries[:-1] + 1, np.diff(boundaries) - 1
        return starts[lengths < length_limit], lengths[lengths < length_limit]


class _Chunker:
    """Consecutive chunks share `max_span` tokens, so that each span is whole in one of them."""

    def __init__(self, max_span: int) -> None:
        self._length = _CHUNK_LENGTH + max_span
        bases = np.array([[_BASE], [pow(_BASE, -1, 2**64)]], np.uint64)
        # The first row starts at the square, so that every token reaches the hash's high bits.
        self._powers = np.cumprod(np.broadcast_to(bases, (2, self._length)), axis=1)
        self._powers[0] *= bases[0]

    def split(self, tokens: np.ndarray) -> Iterator[_Chunk]:
        for offset in range(0, len(tokens), _CHUNK_LENGTH):
            yield _Chunk(offset, tokens[offset : offset + self._length], self._powers)


class _HashSet:
    """Sorted 64-bit hashes. A table of their high bits rejects most queries without a search."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._hashes = np.concatenate(parts)
        self._hashes.sort()
        bit_count = min(len(self._hashes).bit_length() + 4, 28)
        self._shift, self._table = 64 - bit_count, np.zeros(2**bit_count, bool)
        for part in parts:
            self._table[part >> self._shift] = True

    def contains(self, queries: np.ndarray) -> np.ndarray:
        is_found = self._table[queries >> self._shift]
        candidates = queries[is_found]
        indices = np.searchsorted(self._hashes, candidates)
        is_found[is_found.copy()] = self._hashes.take(indices, mode="clip") == candidates
        return is_found
