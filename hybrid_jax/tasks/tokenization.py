"""Text as bytes, or as the tokens of a Hugging Face tokenizer."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers

from hybrid_jax import hub
from hybrid_jax.options import ConfigError

_VOCABULARY, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
# A tokenizer keeps about 100 bytes for each token, so it gets a few lines at a time.
_PIECE = re.compile(r".{1,16384}(?:\Z|\n(?=\S))|.{1,16384}", re.DOTALL)
_PIECES_AT_ONCE = 256


class Bytes:
    end, size = 256, 257

    def stream(self, documents: Sequence[str]) -> np.ndarray:
        """The documents' tokens, with `end` before, between and after them."""
        gap = b"\xff"  # Never a part of UTF-8.
        joined = np.frombuffer(gap.join([b"", *map(str.encode, documents), b""]), np.uint8)
        return np.where(joined == gap[0], np.int16(self.end), joined)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Subwords:
    def __init__(self, source: str | os.PathLike, end_token: str | None) -> None:
        folder = hub.folder(source, [_VOCABULARY, _SETTINGS])
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / _VOCABULARY))
        except Exception as error:  # It raises nothing narrower.
            raise ConfigError(f"{folder / _VOCABULARY} cannot be read: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # Text that spells such a token stays text.
        if end_token is None and (folder / _SETTINGS).exists():
            named = hub.read_json(folder / _SETTINGS).get("eos_token")
            end_token = named.get("content") if isinstance(named, dict) else named
        if end_token is None or (end := self._tokenizer.token_to_id(end_token)) is None:
            raise ConfigError(
                f"{source} has no end token {end_token or 'in its settings'}. Set end_token."
            )
        self.end, self.size = end, max(self._tokenizer.get_vocab().values()) + 1

    def stream(self, documents: Sequence[str]) -> np.ndarray:
        """As for `Bytes`."""
        pieces = (piece for text in documents for piece in (*_PIECE.findall(text), ""))
        parts = [np.array([self.end], np.int32)]
        for batch in itertools.batched(pieces, _PIECES_AT_ONCE):
            parts.append(np.fromiter(itertools.chain(*self._encoded(batch)), np.int32))
        return np.concatenate(parts)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _encoded(self, pieces: Sequence[str]) -> Iterator[list[int]]:
        """An empty piece ends a document."""
        rows = [x.ids for x in self._tokenizer.encode_batch_fast(pieces, add_special_tokens=False)]
        restored = self._tokenizer.decode_batch(rows, skip_special_tokens=False)
        for piece, row, text in zip(pieces, rows, restored, strict=True):
            before, after = (unicodedata.normalize("NFC", x).strip() for x in (piece, text))
            if before != after:
                at = next(n for n in itertools.count() if before[n : n + 1] != after[n : n + 1])
                raise ConfigError(
                    f"The tokenizer turns {before[at : at + 20]!r} into {after[at : at + 20]!r}. "
                    "Bits per byte need one that loses nothing."
                )
            yield row if piece else [self.end]
