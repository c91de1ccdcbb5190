"""A user's text files as documents, and the parts of them that are held out."""

import hashlib
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from etils import epath

from hybrid_jax import storage
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import tables
from hybrid_jax.tasks.base import Split

Unit = Literal["files", "paragraphs", "lines"]

_SHARES = 20  # Validation and test get one each.
_LONG = 2000  # Characters. A shorter document is never cut.
_BREAKS = {"paragraphs": r"\n\s*\n", "lines": r"\n"}


def list_files(paths: Sequence[str | os.PathLike]) -> list[epath.Path]:
    """A folder stands for the `.txt` files in it and in its subdirectories."""
    return [file for path in paths for file in _files(epath.Path(path).expanduser())]


def read(paths: Sequence[str | os.PathLike], unit: Unit) -> list[str]:
    files = list_files(paths)
    if sum(file.stat().length for file in files) > tables.MAX_BYTES:
        raise ConfigError(f"The text is past the limit of {tables.MAX_BYTES // 2**20} MiB.")
    documents = []
    for file in files:
        text = io.StringIO(tables.decoded(file), newline=None).read()  # Every line ends in \n.
        if "\0" in text:
            raise ConfigError(f"{file} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
        parts = re.split(_BREAKS[unit], text) if unit in _BREAKS else [text]
        documents += [part.lstrip("\n").rstrip() for part in parts if part.strip()]
    return documents


def held_out(given: Mapping[Split, list[str]]) -> dict[Split, list[str]]:
    """Takes each missing split from the training text, whatever the tokenizer.

    A long document gives its last twentieths. A short one goes whole, and with all its copies.
    """
    splits = {split: [] if split == Split.TRAIN else list(given.get(split, ())) for split in Split}
    missing = [split for split in Split if split not in given]
    shares = [Split.TRAIN] * (_SHARES - len(missing)) + missing
    for text in given[Split.TRAIN]:
        if len(text) < _LONG:
            number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])
            splits[shares[number % _SHARES]].append(text)
            continue
        for split in dict.fromkeys(shares):
            first = shares.index(split)
            start, end = (len(text) * n // _SHARES for n in (first, first + shares.count(split)))
            splits[split].append(text[start:end])
    for split in (split for split in Split if not splits[split]):
        raise ConfigError(
            f"There is no {split.name.lower()} text. Give more, or files of its own for each split."
        )
    return splits


def _files(path: epath.Path) -> list[epath.Path]:
    if not path.exists():
        raise ConfigError(f"The text file {path} does not exist.")
    if not path.is_dir():
        return [path]
    if not (files := _find_text_files(path, set())):
        raise ConfigError(f"The folder {path} has no .txt file.")
    return files


def _find_text_files(directory: epath.Path, visited: set[str]) -> list[epath.Path]:
    """Skips hidden entries, and a symbolic link to a directory that is in `visited`."""
    identity = str(directory) if storage.is_remote(directory) else os.path.realpath(directory)
    if identity in visited:
        return []
    visited.add(identity)
    files = []
    for entry in storage.list_directory(directory):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            files += _find_text_files(entry, visited)
        elif entry.suffix.lower() == ".txt":
            files.append(entry)
    return files
