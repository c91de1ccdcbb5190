"""Checks a Hugging Face checkpoint against its config, and reads it one parameter at a time."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from hybrid_jax import hub
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError
from hybrid_jax.pretrained import families, files

_FLOATS = ("F32", "BF16", "F16")
_HEAD, _EMBEDDING = "lm_head.weight", "embedding.embedding"
_MOST_NAMED = 5


class Checkpoint:
    def __init__(self, source: str | os.PathLike, revision: str | None = None) -> None:
        folder = hub.folder(source, files.PATTERNS, revision)
        settings = families.Settings(hub.read_json(folder / "config.json"))
        self._tensors = files.tensors(folder)
        try:
            shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
            config, self._sources = families.translate(settings, shapes)
            self._check(config)
        except (ConfigError, TypeError, ZeroDivisionError) as error:
            raise ConfigError(f"{folder}: {error}") from error
        largest = max(self._tensors.values(), key=lambda tensor: math.prod(tensor.shape))
        # float32 holds every float16 exactly, and bfloat16 does not.
        dtype: Literal["bfloat16", "float32"] = "bfloat16" if largest.dtype == "BF16" else "float32"
        self.config = dataclasses.replace(config, dtype=dtype)

    @functools.cached_property
    def digest(self) -> str:
        """Of the weights."""
        digest = hashlib.sha256()
        for name in sorted(self._tensors):
            digest.update(self._tensors[name].read().tobytes())
        return digest.hexdigest()[:16]

    def parameters(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each of ours by its dotted path, with its entries in order but perhaps another shape."""
        for path, pieces in self._sources.items():
            parts = [self._tensors[piece.name].read()[piece.rows] for piece in pieces]
            joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
            yield path, joined.T if path.endswith(".kernel") else joined

    def _check(self, config: ModelConfig) -> None:
        wanted = {x.name: x.shape for pieces in self._sources.values() for x in pieces}
        stored = dict(self._tensors)
        table = stored.get(self._sources[_EMBEDDING][0].name)
        head = stored.pop(_HEAD, None) if config.tie_embeddings else None
        if head and table and not np.array_equal(head.read(), table.read()):
            raise ConfigError(f"tie_word_embeddings is set, but {_HEAD} is not {table.name}.")
        both = [(stored[name], shape) for name, shape in wanted.items() if name in stored]
        faults = {
            "missing": (name for name in wanted if name not in stored),
            "extra": (name for name in stored if name not in wanted),
            "misshapen": (
                f"{x.name} is {list(x.shape)}, not {list(shape)}"
                for x, shape in both
                if x.shape != shape
            ),
            "unsupported": (f"{x.name} is {x.dtype}" for x, _ in both if x.dtype not in _FLOATS),
        }
        found = [f"{kind} tensors: {text}" for kind, x in faults.items() if (text := _some(x))]
        if found:
            raise ConfigError(f"by its config, it has {'. It has '.join(found)}.")


def pretrained_config(source: str | os.PathLike) -> ModelConfig:
    """The stack of a Hugging Face folder or hub id, for a sweep that starts from its weights."""
    return dataclasses.replace(Checkpoint(source).config, dtype="auto", start_from=source)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    rest = [f"and {len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)
    return "; ".join(names[:_MOST_NAMED] + rest)
