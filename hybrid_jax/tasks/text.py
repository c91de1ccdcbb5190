"""Language modelling on a user's text files."""

import dataclasses
import functools
import hashlib
import os
import textwrap
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_jax.options import ConfigError, Count
from hybrid_jax.tasks import epochs, overlap, tokenization
from hybrid_jax.tasks.base import NO_LABEL, Batch, Extent, Place, Split, Task
from hybrid_jax.tasks.documents import Unit, held_out, list_files, read

_COUNTED_AT_ONCE = 2**22
_PASSAGE_BYTES = 100  # Training text that repeats this much held-out text is excluded.
_MAX_EXCLUDED_FRACTION = 0.5


class _Stream(NamedTuple):
    tokens: np.ndarray
    byte_count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Task):
    """Predict the next token of your text files. The difficulty is the length of a row.

    Documents are packed into rows, and each is a segment of its own. Training text that repeats
    validation or test text is replaced by padding.

    Attributes:
      path: UTF-8 files, or folders of `.txt` files.
      validation_path: by default, a twentieth of the text of `path`.
      test_path: likewise.
      documents: what counts as one. Blank lines divide paragraphs.
      tokenizer: a Hugging Face folder or hub id. By default the tokens are bytes.
      end_token: the tokenizer's token between documents; by default its `eos_token`.
    """

    name = "text"
    curriculum: tuple[Count, ...] = (256,)
    test_difficulties: tuple[Count, ...] = (256,)
    per_token: bool = True
    path: tuple[str | os.PathLike, ...] = ()
    validation_path: tuple[str | os.PathLike, ...] = ()
    test_path: tuple[str | os.PathLike, ...] = ()
    documents: Unit = "files"
    tokenizer: str | os.PathLike | None = None
    end_token: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.per_token:
            raise ConfigError("Text is always scored per_token.")

    @functools.cached_property
    def encoding(self) -> tokenization.Bytes | tokenization.Subwords:
        if self.tokenizer is not None:
            return tokenization.Subwords(self.tokenizer, self.end_token)
        if self.end_token is not None:
            raise ConfigError("end_token needs a tokenizer.")
        return tokenization.Bytes()

    @property
    def vocab_size(self) -> int:
        return self.encoding.size

    @property
    def separator(self) -> int:
        return self.encoding.end

    def labels_per_byte(self, split: Split) -> float:
        tokens, byte_count = self._streams[split]
        return (len(tokens) - 1) / byte_count

    def prepared(self) -> Self:
        return dataclasses.replace(self)  # The copy has no cached text.

    def definition(self) -> dict[str, Any]:
        """The tokens stand for the paths, so that a file may move but not change."""
        unused = (*epochs.PATH_OPTIONS.values(), "tokenizer")
        options = {key: x for key, x in super().definition().items() if key not in unused}
        digests = [hashlib.sha256(x.tokens.data).hexdigest()[:16] for x in self._streams.values()]
        return options | {"tokens": digests}

    def extent(self, split: Split, difficulty: Any) -> Extent:
        return Extent(len(self._starts(split, difficulty)), difficulty)

    def draw_block(self, place: Place, difficulty: Any) -> Batch:
        starts, size = epochs.block_of(self._starts(place.split, difficulty), place)
        return self._batch(place.split, starts, size, difficulty)

    def draw_identifying_block(self, size: int) -> Batch:
        """The text as the files hold it, with any repeats of held-out text."""
        length = self.curriculum[-1]
        block_index = Place(0, Split.TRAIN, 0, 0, size)
        starts, size = epochs.block_of(self._starts(Split.TRAIN, length), block_index)
        return self._pack_rows(self._streams[Split.TRAIN].tokens, starts, size, length)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        """Draws with replacement. A sweep calls `draw_block` instead."""
        split = Split.TRAIN if training else Split.TEST
        starts = self._starts(split, difficulty)
        return self._batch(
            split, list(rng.integers(len(starts), size=size) * difficulty), size, difficulty
        )

    def chance(self, difficulty: int) -> float:
        return 1 / self.vocab_size

    def baseline(self, difficulty: int) -> float:
        """Give the commonest token of training."""
        train, test = self._counts
        return float(test[train.argmax()] / test.sum())

    def level(self, difficulty: int) -> dict[str, float]:
        """With the bits per byte of training's token frequencies, each count raised by one."""
        train, test = self._counts
        bits = -test @ np.log2((train + 1) / (train + 1).sum())
        per_byte = float(bits / self._streams[Split.TEST].byte_count)
        excluded = np.count_nonzero(self._training_tokens == NO_LABEL) / train.sum()
        return super().level(difficulty) | {
            "baseline_bits_per_byte": per_byte,
            "excluded_training_text": float(excluded),
        }

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        real = tokens[labels != NO_LABEL]
        parts = np.split(real, np.flatnonzero(real == self.separator))
        return "<end>".join(self.encoding.decode(x[x != self.separator].tolist()) for x in parts)

    @functools.cached_property
    def _streams(self) -> dict[Split, _Stream]:
        if not self.path:
            raise ConfigError(f"The task {self.name} needs a path.")
        paths = {split: getattr(self, option) for split, option in epochs.PATH_OPTIONS.items()}
        splits = held_out({split: read(x, self.documents) for split, x in paths.items() if x})
        return {
            split: _Stream(self.encoding.stream(texts), sum(len(x.encode()) for x in texts))
            for split, texts in splits.items()
        }

    @functools.cached_property
    def _training_tokens(self) -> np.ndarray:
        """The training stream, with `NO_LABEL` for each token that repeats held-out text."""
        tokens, byte_count = self._streams[Split.TRAIN]
        is_text = tokens != self.separator
        passage_length = max(1, _PASSAGE_BYTES * int(is_text.sum()) // byte_count)
        streams = [self._streams[split].tokens for split in Split]
        if self.tokenizer is None:  # A copy whose lines are wrapped elsewhere is a repeat too.
            streams = [np.where(x == ord("\n"), np.int16(ord(" ")), x) for x in streams]
        mask = overlap.find_held_out_tokens(streams[0], streams[1:], self.separator, passage_length)
        if (fraction := mask.sum() / is_text.sum()) > _MAX_EXCLUDED_FRACTION:
            start = int(mask.argmax())
            example = self.encoding.decode(tokens[start:][:40][mask[start:][:40]].tolist())
            files = textwrap.shorten(", ".join(map(str, list_files(self.path))), 400)
            raise ConfigError(
                f"{fraction:.0%} of the training text in {files} is also in the validation or "
                f"test text, as {example!r} is. Remove the duplicates."
            )
        return np.where(mask, NO_LABEL, tokens) if fraction else tokens

    @functools.cached_property
    def _counts(self) -> list[np.ndarray]:
        """Of each label, in training and in the test."""

        def counts(labels: np.ndarray) -> np.ndarray:
            parts = np.array_split(labels, 1 + len(labels) // _COUNTED_AT_ONCE)
            return np.sum([np.bincount(x, minlength=self.vocab_size) for x in parts], axis=0)

        return [counts(self._streams[split].tokens[1:]) for split in (Split.TRAIN, Split.TEST)]

    def _starts(self, split: Split, length: int) -> range:
        return range(0, len(self._streams[split].tokens) - 1, length)

    def _batch(self, split: Split, starts: list[int], size: int, length: int) -> Batch:
        tokens = self._training_tokens if split == Split.TRAIN else self._streams[split].tokens
        return self._pack_rows(tokens, starts, size, length)

    def _pack_rows(self, stream: np.ndarray, starts: list[int], size: int, length: int) -> Batch:
        rows = np.full((size, length + 1), NO_LABEL, np.int32)
        for row, start in zip(rows, starts, strict=False):
            tokens = stream[start : start + length + 1]
            row[: len(tokens)] = tokens
        return Batch(np.where(rows == NO_LABEL, self.separator, rows)[:, :-1], rows[:, 1:])
