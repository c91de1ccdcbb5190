"""Stores each kernel's verdict on disk, and detects a verification that killed its process."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import filelock
import platformdirs

DIRECTORY_VARIABLE = "PALLAS_KERNELS_CACHE_DIR"
_COMPILER_PACKAGES = ("jax", "libtpu", "nvidia-cuda-nvcc", "nvidia-nvjitlink", "nvidia-nvvm")
# Longer than a verification takes, so its holder has hung in the kernel.
_LOCK_TIMEOUT_SECONDS = 600


class Verdict(NamedTuple):
    passed: bool
    reason: str


class InconclusiveError(Exception):
    """The verification says nothing about the kernel, so its verdict is not stored."""


def get_or_verify(key: Mapping[str, Any], verify: Callable[[], Verdict]) -> Verdict:
    """The stored verdict for `key`, the library versions and the source; or else a new one."""
    key = {**key, **_describe_software()}
    directory = os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_cache_path("pallas-kernels")
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    path = pathlib.Path(directory).expanduser() / f"{digest[:32]}.json"
    with contextlib.ExitStack() as stack:
        try:
            # Another process that is verifying this kernel holds the lock, and has not crashed.
            stack.enter_context(filelock.FileLock(f"{path}.lock", _LOCK_TIMEOUT_SECONDS))
        except filelock.Timeout as error:
            raise InconclusiveError(f"another process has not released {error.lock_file}") from None
        except OSError:  # The directory is read-only.
            return _read_verdict(path) or verify()
        if stored := _read_verdict(path):
            return stored
        _write_verdict(path, key, Verdict(False, "the process died during its last verification"))
        try:
            verdict = verify()
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        _write_verdict(path, key, verdict)
        return verdict


def _read_verdict(path: pathlib.Path) -> Verdict | None:
    """`None` if the file is missing or corrupt."""
    try:
        passed, reason = json.loads(path.read_bytes())["verdict"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if passed is True:
        return Verdict(True, reason)
    return Verdict(False, f"{reason} (delete {path} to verify it again)")


def _write_verdict(path: pathlib.Path, key: Mapping[str, Any], verdict: Verdict) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the next process verifies again.
        path.write_text(json.dumps({"verdict": verdict, "key": key}), encoding="utf-8")


@functools.cache
def _describe_software() -> dict[str, Any]:
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if (package.name or "").replace("_", "-").startswith(_COMPILER_PACKAGES)
    }
    source = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return {"versions": versions, "source": source.hexdigest()}
