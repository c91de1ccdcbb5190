"""What the processes of one job say to each other. With one process, each of these is plain."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# A process that hears nothing from another for this long gives up, and ends.
PATIENCE_SECONDS = 30


def connect(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Without a coordinator, JAX finds the others by itself, as on a TPU slice or under Slurm."""
    # That service would replace the handler of SIGTERM, and the sweep saves by itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate" if coordinator else None,
        coordinator_bind_address=coordinator if coordinator and _is_loopback(coordinator) else None,
        heartbeat_timeout_seconds=PATIENCE_SECONDS,
    )


def leads() -> bool:
    """The first process alone writes to the folder."""
    return jax.process_index() == 0


def decided[T](decide: Callable[[], T]) -> T:
    """The leader's answer, which must be JSON data, on every host."""
    if jax.process_count() == 1:
        return decide()
    payload = np.frombuffer(json.dumps(decide() if leads() else None).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(payload, 1 << size.bit_length()))
    return json.loads(np.asarray(shared, np.uint8)[:size].tobytes())


def on_any(flags: Any) -> Any:
    """For each entry, whether it is true on some host."""
    if jax.process_count() == 1:
        return flags
    return np.asarray(multihost_utils.process_allgather(np.asarray(flags))).any(axis=0)


def fetch(arrays: Any) -> Any:
    """Whole, in NumPy."""
    if jax.process_count() == 1:
        return jax.device_get(arrays)
    return multihost_utils.process_allgather(arrays, tiled=True)


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Reads only this host's parts of a NumPy array."""
    if isinstance(array, jax.Array):
        return array
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def own_ranges(sharding: jax.sharding.Sharding, shape: tuple[int, int]) -> tuple[range, range]:
    """Along each axis, a range that covers this host's parts."""
    parts = [x for x in sharding.addressable_devices_indices_map(shape).values() if x]

    def covering(axis: int) -> range:
        own = [range(shape[axis])[part[axis]] for part in parts]
        return range(min(x.start for x in own), max(x.stop for x in own))

    return covering(0), covering(1)


def _is_loopback(address: str) -> bool:
    return address.startswith(("localhost:", "127.", "[::1]:"))
