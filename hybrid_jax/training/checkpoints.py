"""One run's checkpoints. The only module that knows Orbax."""

import contextlib
import functools
import glob
import json
import logging
import re
import sys
import threading
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from hybrid_jax import storage
from hybrid_jax.options import StorageError, digest
from hybrid_jax.training import hosts

_KEPT = 2
# Orbax writes to an object store in place, and creates this file last.
_COMMIT_MARKER = "commit_success.txt"
# Orbax numbers its operations with a process-wide counter, and cells may train in threads.
_one_at_a_time = threading.Lock()


class DamagedError(Exception):
    """These folders' checkpoints of one step cannot be read."""

    def __init__(self, folders: list[epath.Path]) -> None:
        super().__init__(folders)
        self.folders = folders


class VerificationError(Exception):
    """A checkpoint is unreadable, or is not what was saved. The message says which."""


def steps(folder: epath.Path) -> list[int]:
    """Of the complete checkpoints, from the oldest."""
    return sorted(int(x.name) for x in storage.list_directory(folder) if _is_complete(x))


def save(folder: epath.Path, step: int, run: str, arrays: Any, progress: dict[str, Any]) -> None:
    """Every host calls this, and the leader writes. Older ones go only once this is whole."""

    def remove_incomplete() -> None:
        for entry in storage.list_directory(folder):
            if entry.name.partition(".")[0].isdecimal() and not _is_complete(entry):
                entry.rmtree()

    checksums = {name: compute_checksum(tree) for name, tree in arrays.items()}
    checksums["progress"] = digest([run, step, progress])
    # One array of bytes, because Orbax would store each number of the curve as an array of its own.
    encoded = np.frombuffer(json.dumps([progress, checksums]).encode(), np.uint8)
    contents = {"arrays": arrays, "progress": {"json": encoded}}
    try:
        hosts.decided(remove_incomplete)
        context = ocp.Context()
        # OCDBT rewrites one manifest faster than an object store allows. Orbax also merges its
        # parts by a glob, which finds none if the path looks like a pattern.
        context.array.saving.use_ocdbt = not (
            storage.is_remote(folder) or glob.has_magic(str(folder))
        )
        with _one_at_a_time, context:
            ocp.save_checkpointables(folder / str(step), contents)
        for old in steps(folder)[:-_KEPT] if hosts.leads() else ():
            _remove(folder / str(old))
    except jax.errors.JaxRuntimeError:  # Another host is gone.
        raise
    except Exception as error:  # Its storage layer raises ValueError, too.
        raise StorageError(folder / str(step), error) from error


def load(folder: epath.Path, step: int, run: str, like: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the entries of the arrays that `like` has, and the progress, both verified.

    `run` is the id under which they were saved. A checkpoint may also hold its progress as a tree
    without checksums, which is the other layout of format version 1.
    """
    try:
        with _configure_loading(partial="optimizer" not in like):
            loaded = {
                name: ocp.load_checkpointables(folder / str(step), {name: template})[name]
                for name, template in (("progress", None), ("arrays", like))
            }
        if "curve" in loaded["progress"]:
            return loaded["arrays"], loaded["progress"]
        progress, checksums = json.loads(np.asarray(loaded["progress"]["json"]).tobytes())
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises many kinds, and some messages list whole arrays.
        _silence_pending_reads()
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        raise VerificationError(f"{type(cause).__name__}: {first_line[:300]}") from error
    if checksums.get("progress") != digest([run, step, progress]):
        raise VerificationError(f"its progress is not that of run {run} at step {step}")
    for name, tree in loaded["arrays"].items():
        if checksums.get(name) != compute_checksum(tree):
            raise VerificationError(f"the checksum of its {name} does not match")
    return loaded["arrays"], progress


def compute_checksum(arrays: Any) -> str:
    """Hashes the bytes of each array in a tree, in the order of its leaves."""
    leaves = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in jax.tree.leaves(arrays))
    return digest([zlib.crc32(x.data) for x in leaves])


def drop_after(folder: epath.Path, step: int) -> None:
    for later in (x for x in steps(folder) if x > step):
        _remove(folder / str(later))


def set_aside(folder: epath.Path, step: int) -> epath.Path:
    """Keeps it, since the fault may lie with the storage and pass."""
    kept = folder.parent / f"unreadable_{step}_{uuid.uuid4().hex[:8]}"
    (folder / str(step)).rename(kept)
    return kept


def _is_complete(path: epath.Path) -> bool:
    if not path.name.isdecimal():
        return False
    return not storage.is_remote(path) or (path / _COMMIT_MARKER).exists()


def _remove(path: epath.Path) -> None:
    """Marks it incomplete first, so that a partly deleted checkpoint is never loaded."""
    if storage.is_remote(path):
        (path / _COMMIT_MARKER).unlink()
    else:
        path = path.rename(path.with_name(f"{path.name}.deleted-{uuid.uuid4().hex[:8]}"))
    path.rmtree()


@contextlib.contextmanager
def _configure_loading(partial: bool) -> Iterator[None]:
    """Each host reads by itself, so that an error on one does not leave the others waiting."""
    context, own = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = own, {own}
    context.pytree.loading.partial_load = partial
    with _one_at_a_time, context:
        yield


@functools.cache
def _silence_pending_reads() -> None:
    """Orbax abandons its other reads when one fails, and each would later print a traceback."""
    report_unraisable = sys.unraisablehook

    def filter_unraisable(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report_unraisable(event)

    def filter_log(record: logging.LogRecord) -> bool:
        return not re.search(r"(?s)never retrieved.*(OCDBT|zarr)", record.getMessage())

    sys.unraisablehook = filter_unraisable
    logging.getLogger("asyncio").addFilter(filter_log)
