"""Hugging Face folders, local or from the hub."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from hybrid_jax.options import ConfigError


def folder(
    source: str | os.PathLike, files: Sequence[str], revision: str | None = None
) -> pathlib.Path:
    """Of a hub's model, fetches only the files that match these patterns."""
    path = pathlib.Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise ConfigError(f"{path} is not a folder.")
    import huggingface_hub  # Slow to import.

    try:
        found = huggingface_hub.snapshot_download(
            source, revision=revision, allow_patterns=list(files)
        )
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{source} is not a folder, and the Hugging Face hub did not give it: {error}"
        ) from error
    return pathlib.Path(found)


def read_json(path: pathlib.Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError(f"{path} does not exist.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content
