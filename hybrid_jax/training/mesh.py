"""Lays an ensemble over the devices of every host."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
import psutil
from jax.experimental import mesh_utils

from hybrid_jax import memory, mixers
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError
from hybrid_jax.training.config import MeshConfig
from hybrid_jax.training.sharding import AXES

_USABLE_MEMORY = 0.8
_TRAINING_BYTES_PER_PARAMETER = 16  # The value, its gradient and two moments, in float32.


def build(config: MeshConfig, members: int, batch_size: int) -> jax.sharding.Mesh:
    shape, devices = _shape(config, members, batch_size), jax.devices()
    if devices[0].platform == "tpu" and math.prod(shape) == len(devices):
        grid = mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(grid, AXES)


def check(config: MeshConfig, model: ModelConfig, batch_size: int) -> None:
    """Refuses a mesh that does not fit, and names the nearest that does."""
    if not (fault := next(_faults(config, model, batch_size), None)):
        return
    asked = {name: size for name in AXES if (size := getattr(config, name) or 0) > 1}
    asked |= {name: 1 for name in AXES[:2] if getattr(config, name) == 1}
    count = jax.device_count()
    sizes = [size for size in range(1, count + 1) if count % size == 0]
    offers = [
        dict(zip(asked, x, strict=True))
        for x in itertools.product(sizes, repeat=len(asked))
        if math.prod(x) <= count
    ]
    offers.sort(key=lambda offer: sum(abs(math.log(offer[x] / asked[x])) for x in asked))
    for offer in offers:
        if not any(_faults(dataclasses.replace(config, **offer), model, batch_size)):
            flags = " ".join(f"--config.mesh.{name}={size}" for name, size in offer.items())
            raise ConfigError(f"{fault} This would fit: {flags}")
    raise ConfigError(f"{fault} The default mesh would fit.")


def _shape(config: MeshConfig, members: int, batch_size: int) -> tuple[int, ...]:
    room = jax.device_count() // (config.fsdp * config.sequence * config.tensor)
    rows = batch_size // config.fsdp
    if jax.process_count() > 1:  # No host may be left without a part.
        data = config.data or (
            room // config.ensemble
            if config.ensemble
            else math.gcd(room // math.gcd(room, members), rows)
        )
        ensemble = config.ensemble or room // data
    else:  # The fewest devices that give the fewest members on each.
        per_device = math.ceil(members / (room // (config.data or 1)))
        ensemble = config.ensemble or math.ceil(members / per_device)
        data = config.data or math.gcd(room // ensemble, rows)
    return ensemble, data, config.fsdp, config.sequence, config.tensor


def _faults(config: MeshConfig, model: ModelConfig, batch_size: int) -> Iterator[str]:
    needed, count = math.prod(getattr(config, name) or 1 for name in AXES), jax.device_count()
    if needed > count:
        where = "local devices" if jax.process_count() == 1 else "devices"
        yield f"The mesh needs {needed} devices, but there are {count} {where}."
        return
    if batch_size % (sharers := (config.data or 1) * config.fsdp):
        yield f"mesh.data × mesh.fsdp is {sharers}, which must divide batch_size={batch_size}."
        return
    shape = _shape(config, 1, batch_size)
    if jax.process_count() > 1 and (math.prod(shape) < count or batch_size % (shape[1] * shape[2])):
        yield f"Several hosts need a mesh of all their {count} devices that divides the batch."
    for name in ("fsdp", "tensor"):
        if model.width % (size := getattr(config, name)):
            yield f"mesh.{name}={size} must divide width={model.width}."
    for layer in model.layers:
        if (heads := getattr(layer, "heads", None) or 1) > 1 and heads % config.tensor:
            yield f"mesh.tensor={config.tensor} must divide the {heads} heads of {layer.name}."
        if config.sequence > 1 and not isinstance(layer, mixers.SPLIT_ALONG_TIME):
            yield f"mesh.sequence cannot split {layer.name}, which is not a linear recurrence here."


def memory_budget(config: MeshConfig, sharers: int) -> float:
    """Bytes on each device, for one of `sharers` ensembles that train at once."""
    if config.memory_gb:
        return config.memory_gb * 1e9 / sharers
    if jax.default_backend() == "cpu":
        sharers *= jax.local_device_count()
    return _USABLE_MEMORY * memory.get_device_capacity() / sharers


def estimate_run_bytes(config: MeshConfig, parameter_count: int) -> float:
    """Returns a lower bound on the memory that one run takes on a device, without activations."""
    shard_count = config.fsdp * config.tensor
    if jax.default_backend() == "cpu":  # The devices of a host share its memory.
        shard_count = min(shard_count, jax.process_count())
    return _TRAINING_BYTES_PER_PARAMETER * parameter_count / shard_count


def lone_cpu_cores() -> int | None:
    """The cores that this process may use, if its only device is a CPU."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return None
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
