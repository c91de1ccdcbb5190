"""Keeps two jobs from training one run. A job that is killed holds nothing for long."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Self

import filelock
from etils import epath

from hybrid_jax import storage
from hybrid_jax.options import StorageError

RENEWAL_SECONDS, LEASE_SECONDS = 10.0, 60.0


class Locks:
    """The file system's own, which end with their process."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @contextlib.contextmanager
    def claim(self, run: epath.Path) -> Iterator[bool]:
        """Gives whether this job has the run, until the context ends."""
        lock = filelock.FileLock(run / "lock", timeout=0)
        try:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire()
            yield lock.is_locked
        finally:
            lock.release()

    def confirm(self) -> None:
        """Raises if another job may have taken this one's runs."""


class Leases(Locks):
    """For object stores, which have no locks.

    A job rewrites its own pulse, and names itself in each run that it wants. It has the run if it
    then finds no other live job named there. Only the store's clock is compared with itself.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._pulses, self._name = folder / "jobs", uuid.uuid4().hex
        self._ended, self._alive = threading.Event(), set[str]()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        self._renewed, self._lapsed = time.time(), False
        self._beat()
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        _release(self._pulses / self._name)

    @contextlib.contextmanager
    def claim(self, run: epath.Path) -> Iterator[bool]:
        own = run / "claims" / self._name
        try:
            storage.write_atomically(own, b"")
            if not (free := self._is_free(own)):
                own.unlink()
            yield free
        finally:
            _release(own)

    def confirm(self) -> None:
        if self._lapsed or time.time() - self._renewed > LEASE_SECONDS - RENEWAL_SECONDS:
            raise StorageError(self._pulses, "the lease expired; another job may have its runs.")

    def _is_free(self, own: epath.Path) -> bool:
        def rivals() -> list[str]:
            claims = storage.list_directory(own.parent)
            return [x.name for x in claims if x != own and self._lives(x.name)]

        if (found := rivals()) and self._name < min(found):
            time.sleep(RENEWAL_SECONDS / 5)  # If they came at the same moment, they now give way.
            found = rivals()
        return not found

    def _lives(self, job: str) -> bool:
        """Waits until its pulse beats again, or its lease runs out."""
        first = latest = self._last_beat(job)
        while latest is not None and (self._last_beat(self._name) or 0) - latest < LEASE_SECONDS:
            if latest != first or job in self._alive:
                self._alive.add(job)
                return True
            self.confirm()
            time.sleep(RENEWAL_SECONDS / 10)
            latest = self._last_beat(job)
        return False

    def _last_beat(self, job: str) -> float | None:
        try:
            return (self._pulses / job).stat().mtime
        except FileNotFoundError:
            return None

    def _beat(self) -> None:
        storage.write_atomically(self._pulses / self._name, b"")
        self._lapsed |= time.time() - self._renewed > LEASE_SECONDS - RENEWAL_SECONDS
        self._renewed = time.time()

    def _keep_beating(self) -> None:
        while not self._ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StorageError):  # If it lasts, `confirm` says so.
                self._beat()


def _release(path: epath.Path) -> None:
    with contextlib.suppress(Exception):  # If the store fails, the lease expires by itself.
        path.unlink(missing_ok=True)
