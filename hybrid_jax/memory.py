"""The memory capacity of this host's devices, and the refusal of a model that exceeds it."""

import contextlib
import pathlib

import jax
import psutil

from hybrid_jax.options import ConfigError

_CONTAINER_LIMIT_PATH = pathlib.Path("/sys/fs/cgroup/memory.max")


def get_device_capacity() -> float:
    """Returns the bytes of one device. That of a CPU device is the memory of its host."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    host_bytes = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # Without a limit, it is absent or holds "max".
        host_bytes = min(host_bytes, int(_CONTAINER_LIMIT_PATH.read_bytes()))
    return host_bytes


def check_capacity(subject: str, device_bytes: float, advice: str) -> None:
    """Raises if `subject` needs `device_bytes` on each device, and a device has fewer."""
    if device_bytes > (capacity := get_device_capacity()):
        raise ConfigError(
            f"{subject} needs at least {device_bytes / 1e9:,.1f} GB of memory on each device, "
            f"and a device has {capacity / 1e9:,.1f} GB. {advice}"
        )
