"""File operations that behave alike on a file system and on an object store."""

import contextlib
import os
import uuid

import fsspec
from etils import epath

from hybrid_jax.options import StorageError

PARTIAL_SUFFIX = ".partial"


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def disable_listing_cache(path: epath.Path) -> None:
    """epath keeps one fsspec client for the process, which earlier calls may have created."""
    backend = getattr(path, "_backend", None)
    if backend is not None and hasattr(backend, "fs"):  # TensorFlow's backend has no such cache.
        client = backend.fs(path)
        client.dircache.use_listings_cache = False
        client.invalidate_cache()


def list_directory(path: epath.Path) -> list[epath.Path]:
    """Returns the sorted entries of `path`, or none if it does not exist.

    Unlike `glob`, this reads no character of `path` as a pattern. It omits the marker object
    that represents an empty directory in an object store.
    """
    try:
        entries = sorted(path.iterdir())
    except FileNotFoundError:
        return []
    # gcsfs lists the marker under the name of the directory itself, or under an empty name.
    return [x for x in entries if x != path and (x.name != path.name or x.exists())]


def write_atomically(path: epath.Path, content: bytes) -> None:
    """A reader, or a rerun after a crash or a power loss, sees the old file or the new one."""
    try:
        if is_remote(path):
            # An object appears when its upload is complete. A file object whose upload had failed
            # would try it again when it is garbage collected.
            client, name = fsspec.url_to_fs(str(path))
            client.pipe_file(name, content)
        else:
            _replace_file(path, content)
    except Exception as error:  # The errors of gcsfs and aiohttp are not OSError.
        raise StorageError(path, error) from error


def _replace_file(path: epath.Path, content: bytes) -> None:
    partial = path.with_name(f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
