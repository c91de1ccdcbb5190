"""The function-composition tasks (Cooper, Diakonikolas, Ma and Sala, arXiv 2603.08859).

In each, a small control value from far back says which earlier token to return.
"""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np

from hybrid_jax.options import ConfigError, Count, Range
from hybrid_jax.tasks.positions import latest, token_at
from hybrid_jax.tasks.tagging import TaggingTask, Words

_Frequency = Annotated[float, Range("above 0 and below 1", lambda x: 0 < x < 1)]
_RARE_SHARE = 0.03
_MAX_OFFSETS, _MAX_KEYS = 64, 2**32


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectiveCopy(TaggingTask):
    """The latest number says how far back to copy from.

    Attributes:
      offsets: the value of each number token.
      number_share: how often a token is a number.
      mixed: half the examples have a share of 0.03 instead, and the others end in a number.
      test_number_share: the share in all test examples, if it differs.
    """

    name = "selective_copy"
    words: Words = 26
    offsets: tuple[Count, ...] = (5, 6, 7, 8, 9)
    number_share: _Frequency = 0.2
    mixed: bool = False
    test_number_share: _Frequency | None = None

    @property
    def shortest(self) -> int:
        if not 0 < len(set(self.offsets)) == len(self.offsets) <= _MAX_OFFSETS:
            raise ConfigError(
                f"offsets must be 1 to {_MAX_OFFSETS} different numbers; got {self.offsets}."
            )
        return min(self.offsets) + 1

    @property
    def own_symbols(self) -> tuple[str, ...]:
        return tuple(map(str, self.offsets))

    @property
    def tested(self) -> Self:
        if self.test_number_share is None:
            return self
        return dataclasses.replace(self, number_share=self.test_number_share, mixed=False)

    def draw_tokens(self, rng: np.random.Generator, last: np.ndarray, length: int) -> np.ndarray:
        words, draw = super().draw_tokens(rng, last, length), rng.random((len(last), length))
        is_number = draw < self.number_share
        if self.mixed:
            rare = rng.random(last.shape) < 0.5
            is_number = np.where(rare, draw < _RARE_SHARE, is_number | (np.arange(length) == last))
        numbers = self.words + rng.integers(len(self.offsets), size=words.shape)
        return np.where(is_number, numbers, words)

    def sources(self, tokens: np.ndarray) -> np.ndarray:
        number = token_at(tokens, latest(tokens >= self.words)) - self.words
        offset = np.array(self.offsets)[number.clip(0)]
        return np.where(number < 0, -1, np.arange(tokens.shape[1]) - offset)

    def shortcuts(self, tokens: np.ndarray) -> Iterable[np.ndarray]:
        """Ignore the numbers: copy from one offset, or the commonest token among all of them."""
        position = np.arange(tokens.shape[1])
        candidates = np.stack([token_at(tokens, position - n) for n in self.offsets], dtype="i4")
        votes = np.stack([(candidates == x).sum(0, dtype="i1") * (x >= 0) for x in candidates])
        return [*candidates, np.take_along_axis(candidates, votes.argmax(0)[None], 0)[0]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingRecall(TaggingTask):
    """The latest bits spell a word. What followed that word when it last came?

    Attributes:
      words: a power of two.
      bit_share: how often a token is a bit.
      test_bit_share: the share in test examples, if it differs.
      bits: `scattered` among the words, or only at the `end`, where the one label is.
    """

    name = "decoding_recall"
    words: Words = 32
    bit_share: _Frequency = 0.2
    test_bit_share: _Frequency | None = None
    bits: Literal["scattered", "end"] = "scattered"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.words.bit_count() != 1:
            raise ConfigError(f"{self.name} needs a power of two for words; got {self.words}.")
        if self.bits == "end" and self.test_bit_share:
            raise ConfigError("test_bit_share needs bits='scattered'.")

    @property
    def shortest(self) -> int:
        return 2 if self.bits == "scattered" else self._code_length + 1

    @property
    def own_symbols(self) -> tuple[str, ...]:
        return "0", "1"

    @property
    def tested(self) -> Self:
        return dataclasses.replace(self, bit_share=self.test_bit_share or self.bit_share)

    @property
    def _code_length(self) -> int:
        return self.words.bit_length() - 1

    def draw_tokens(self, rng: np.random.Generator, last: np.ndarray, length: int) -> np.ndarray:
        words = super().draw_tokens(rng, last, length)
        if self.bits == "scattered":
            is_bit = rng.random(words.shape) < self.bit_share
        else:
            is_bit = np.arange(length) > last - self._code_length
        return np.where(is_bit, self.words + rng.integers(2, size=words.shape), words)

    def is_query(self, position: np.ndarray, last: np.ndarray) -> np.ndarray:
        return position <= last if self.bits == "scattered" else position == last

    def sources(self, tokens: np.ndarray) -> np.ndarray:
        last_bit = at = latest(tokens >= self.words)
        word = np.zeros_like(tokens)
        for place in range(self._code_length):
            word += (token_at(tokens, at) > self.words) << place
            at = token_at(last_bit, at - 1)
        return _after_latest_match(tokens, word)

    def shortcuts(self, tokens: np.ndarray) -> Iterable[np.ndarray]:
        """Always answer with one bit, or repeat the token."""
        return np.full_like(tokens, self.words), tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiKeyRecall(TaggingTask):
    """What followed the last few words when they last came in this order?

    Attributes:
      key_length: how many words make a key.
    """

    name = "multi_key_recall"
    words: Words = 8
    key_length: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.words**self.key_length > _MAX_KEYS:
            raise ConfigError(
                f"{self.words} words make more than 2**32 keys of length {self.key_length}."
            )

    @property
    def shortest(self) -> int:
        return self.key_length + 1

    def sources(self, tokens: np.ndarray) -> np.ndarray:
        return self._after_key(tokens, self.key_length)

    def shortcuts(self, tokens: np.ndarray) -> Iterable[np.ndarray]:
        """Repeat the token, or match only its last word."""
        yield tokens
        if self.key_length > 1:
            yield token_at(tokens, self._after_key(tokens, 1))

    def _after_key(self, tokens: np.ndarray, size: int) -> np.ndarray:
        keys = sum(np.roll(tokens, age, axis=1) * self.words**age for age in range(size))
        # The first positions end no whole key, so each gets one that matches nothing.
        position = np.arange(tokens.shape[1])
        keys = np.where(position < size - 1, self.words**size + position, keys)
        return _after_latest_match(keys, keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needle(TaggingTask):
    """A marker stands in the first half. From then on, name the word that followed it."""

    name = "needle"
    words: Words = 100

    @property
    def shortest(self) -> int:
        return 4

    @property
    def own_symbols(self) -> tuple[str, ...]:
        return "*", "?"

    @property
    def answer_count(self) -> int:
        return self.words

    def draw_tokens(self, rng: np.random.Generator, last: np.ndarray, length: int) -> np.ndarray:
        tokens = super().draw_tokens(rng, last, length)
        np.put_along_axis(tokens, rng.integers((last + 1) // 2), self.words, axis=1)
        np.put_along_axis(tokens, last, self.words + 1, axis=1)
        return tokens

    def sources(self, tokens: np.ndarray) -> np.ndarray:
        needle = (tokens == self.words).argmax(axis=1, keepdims=True) + 1
        return np.where(np.arange(tokens.shape[1]) >= needle, needle, -1)

    def shortcuts(self, tokens: np.ndarray) -> Iterable[np.ndarray]:
        """Repeat the token, which is right on the needle itself."""
        return [tokens]


def _after_latest_match(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """The position after the last earlier one whose key equals the query, or -1."""
    rows, length = keys.shape
    span, position = max(keys.max(initial=0), queries.max(initial=0)) + 1, np.arange(length)

    def codes(x: np.ndarray) -> np.ndarray:
        return (np.arange(rows)[:, None] * span + x) * length + position

    ordered, wanted = np.sort(np.append(codes(keys), -1)), codes(queries)
    before = ordered[np.searchsorted(ordered, wanted) - 1]
    return np.where(before // length == wanted // length, before % length + 1, -1)
