"""A task whose examples are the rows of a user's file."""

import collections
import dataclasses
import functools
import hashlib
import json
import os
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from etils import epath

from hybrid_jax.options import ConfigError, Count
from hybrid_jax.tasks import corpus, epochs, rendering
from hybrid_jax.tasks.base import (
    MAX_DIFFICULTY,
    NO_LABEL,
    Batch,
    Extent,
    Place,
    Split,
    Task,
)
from hybrid_jax.tasks.corpus import Pair

MAX_VOCABULARY = 2**17
_LEAST_PADDED_LENGTH = 32


class _Data(NamedTuple):
    """The ids are those of the targets' tokens, END, the other tokens, SEPARATOR and PAD."""

    splits: dict[Split, list[Pair]]  # From the shortest input to the longest.
    ids: dict[str, int]
    end: int
    selections: dict[tuple[Split, int, int], tuple[list[Pair], int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileTask(Task):
    """Inputs and targets from your CSV or JSON Lines file. The difficulty is the input's length.

    Attributes:
      curriculum: each stage trains on the inputs up to its length. The last has them all.
      test_difficulties: the upper ends of the bins of length in which test rows are scored.
      path: the examples.
      validation_path: by default, a tenth of the different inputs of `path`.
      test_path: likewise.
      input_column: its name, in any case.
      target_column: likewise.
      unit: the tokens of a text. A list gives its own.
      targets: an `answer` is written out after the input; `tags` label its tokens one for one.
      no_label: the tags that mark a position as unscored, as null does.
    """

    name = "file"
    curriculum: tuple[Count, ...] = (MAX_DIFFICULTY,)
    test_difficulties: tuple[Count, ...] = (MAX_DIFFICULTY,)
    path: str | os.PathLike | None = None
    validation_path: str | os.PathLike | None = None
    test_path: str | os.PathLike | None = None
    input_column: str = "input"
    target_column: str = "target"
    unit: corpus.Unit = "words"
    targets: Literal["answer", "tags"] = "answer"
    no_label: tuple[str | int, ...] = ("_", -100)

    def prepared(self) -> Self:
        """Reads the files, and ends the last stage and the last bin at the longest input."""
        data = dataclasses.replace(self)._data  # The copy has no cached rows.
        splits = data.splits

        def covering(bounds: tuple[int, ...], *covered: Split) -> list[int]:
            longest = max(len(splits[split][-1].input) for split in covered)
            kept = sorted(bound for bound in bounds if bound < MAX_DIFFICULTY)
            return kept if kept and kept[-1] >= longest else [*kept, longest]

        task = dataclasses.replace(
            self,
            curriculum=tuple(covering(self.curriculum, Split.TRAIN, Split.VALIDATION)),
            test_difficulties=tuple(covering(self.test_difficulties, Split.TEST)),
        )
        vars(task)["_data"] = data
        return task

    def definition(self) -> dict[str, Any]:
        """The rows stand for the paths, so that a file may move but not change."""
        options = {
            k: x for k, x in super().definition().items() if k not in epochs.PATH_OPTIONS.values()
        }
        return options | {"rows": self._digest}

    def extent(self, split: Split, difficulty: Any) -> Extent:
        rows, longest = self._selection(split, difficulty)
        return Extent(len(rows), longest)

    @property
    def is_ragged(self) -> bool:
        return True

    @property
    def vocab_size(self) -> int:
        return len(self._data.ids) + 3

    @property
    def label_count(self) -> int:
        return self._data.end + (self.targets == "answer")

    def draw_block(self, place: Place, difficulty: Any) -> Batch:
        """Training goes through shuffled epochs. The other splits are blank past their end."""
        rows, longest = self._selection(place.split, difficulty)
        return self._batch(*epochs.block_of(rows, place), longest)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        """Draws with replacement. A sweep calls `draw_block` instead."""
        rows, longest = self._selection(Split.TRAIN if training else Split.TEST, difficulty)
        return self._batch([rows[n] for n in rng.integers(len(rows), size=size)], size, longest)

    def chance(self, difficulty: int) -> float:
        if self.per_token:
            return 1 / self.label_count
        rows = self._selection(Split.TEST, difficulty)[0]
        counts = [sum(x not in self._unscored for x in pair.target) for pair in rows]
        return float(np.mean([(1 / self._data.end) ** count for count in counts]))

    def baseline(self, difficulty: int) -> float:
        """Give the commonest answer in training, or each token's commonest tag."""
        scores = []
        for pair in self._selection(Split.TEST, difficulty)[0]:
            if self.targets == "answer":
                truths = zip((*pair.target, None), (*self._commonest[None], None), strict=False)
                right, count = sum(x == y for x, y in truths), len(pair.target) + 1
            else:
                cases = self._cases(pair)
                right, count = sum(self._commonest.get(x) == y for x, y in cases), len(cases)
            scores.append(right / count if self.per_token else right == count)
        return max(self.chance(difficulty), float(np.mean(scores)))

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        names, end = [x if x.isprintable() else repr(x) for x in self._data.ids], self._data.end
        real = tokens != self.vocab_size - 1
        symbols = [*names[:end], "<end>", *names[end:], "<answer>"]
        return rendering.aligned(tokens[real], labels[real], symbols)

    @functools.cached_property
    def _unscored(self) -> list[str]:
        return [*map(str, self.no_label), ""] if self.targets == "tags" else []

    @functools.cached_property
    def _data(self) -> _Data:
        if self.path is None:
            raise ConfigError(f"The task {self.name} needs a path.")
        columns = self.input_column, self.target_column
        paths = {
            split: epath.Path(path).expanduser()
            for split, option in epochs.PATH_OPTIONS.items()
            if (path := getattr(self, option)) is not None
        }
        given = corpus.read(paths, columns, self.unit, self._unscored)
        splits = {
            split: sorted(pairs, key=lambda pair: (len(pair.input), pair))
            for split, pairs in corpus.held_out(given).items()
        }
        pairs = [pair for pairs in splits.values() for pair in pairs]
        targets = {x for pair in pairs for x in pair.target} - set(self._unscored)
        others = {x for pair in pairs for x in pair.input} - targets
        if (count := len(targets) + len(others)) > MAX_VOCABULARY:
            raise ConfigError(
                f"{self.path} has {count} different tokens, past the limit of {MAX_VOCABULARY}."
            )
        ids = {x: n + (x in others) for n, x in enumerate([*sorted(targets), *sorted(others)])}
        return _Data(splits, ids, len(targets), {})

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for split in Split:
            digest.update(json.dumps(self._data.splits[split]).encode())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def _commonest(self) -> dict[str | None, Any]:
        pairs = self._data.splits[Split.TRAIN]
        counts = collections.Counter(case for pair in pairs for case in self._cases(pair))
        return dict(case for case, _ in reversed(counts.most_common()))

    def _cases(self, pair: Pair) -> list[tuple[str | None, Any]]:
        """What the shortcut may look at, and what it must then say."""
        if self.targets == "answer":
            return [(None, pair.target)]
        return [(x, tag) for x, tag in zip(*pair, strict=True) if tag not in self._unscored]

    def _selection(self, split: Split, longest: int) -> tuple[list[Pair], int]:
        """The rows of a stage or a bin, and the positions that the longest takes."""
        bounds = self.test_difficulties if split == Split.TEST else ()
        above = max((bound for bound in bounds if bound < longest), default=0)
        key, known = (split, above, longest), self._data.selections
        if key not in known:
            rows = [pair for pair in self._data.splits[split] if above < len(pair.input) <= longest]
            if not rows:
                raise ConfigError(
                    f"No {split.name.lower()} row of {self.name} has an input of {above + 1} to "
                    f"{longest} tokens."
                )
            answered = self.targets == "answer"
            known[key] = rows, max(len(x) + answered * (len(y) + 1) for x, y in rows)
        return known[key]

    def _batch(self, pairs: list[Pair], size: int, longest: int) -> Batch:
        encoded = [self._encode(pair) for pair in pairs]
        # A few lengths, so that one long row slows only its own batch, and few programs compile.
        needed = max([_LEAST_PADDED_LENGTH, *(len(tokens) for tokens, _ in encoded)])
        shape = size, min(longest, 1 << (needed - 1).bit_length())
        tokens, labels = (
            np.full(shape, self.vocab_size - 1, np.int32),
            np.full(shape, NO_LABEL, np.int32),
        )
        content = np.zeros((size, 1), np.int64)
        for index, (own_tokens, own_labels) in enumerate(encoded):
            tokens[index, : len(own_tokens)] = own_tokens
            labels[index, : len(own_labels)] = own_labels
            content[index] = pairs[index].fingerprint
        return Batch(tokens, labels, content)

    def _encode(self, pair: Pair) -> tuple[list[int], list[int]]:
        ids, unscored = self._data.ids, self._unscored
        tokens = [ids[x] for x in pair.input]
        target = [NO_LABEL if x in unscored else ids[x] for x in pair.target]
        if self.targets == "tags":
            return tokens, target
        labels = [*[NO_LABEL] * len(tokens), *target, self._data.end]
        return [*tokens, self.vocab_size - 2, *target], labels
