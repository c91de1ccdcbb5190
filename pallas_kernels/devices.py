"""The device that a program is traced for, and the Pallas kernels that it can run."""

import re
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import backend
from jax.sharding import AbstractMesh

PallasImplementation = Literal["mosaic_gpu", "mosaic_tpu"]

# As `jax.lax.platform_dependent` names them.
LOWERING_PLATFORMS = {"mosaic_gpu": "cuda", "mosaic_tpu": "tpu"}
# A device that is not attached has a name but no compute capability.
_HOPPER_NAME = re.compile(r"\bG?H\d{2,3}\b")


class Target(NamedTuple):
    """A kind of device. It need not be attached, as when compiling ahead of time.

    Attributes:
      platform: `cpu`, `gpu` or `tpu`.
      kind: its `device_kind`.
      compute_capability: major and minor version, for an NVIDIA GPU where they are known.
    """

    platform: str
    kind: str
    compute_capability: tuple[int, ...] | None = None


def get_mesh(arrays: Any = ()) -> AbstractMesh:
    """The mesh of the context, or else of the first array that has one. It may be empty."""
    meshes = (
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)
    )
    context_mesh = jax.sharding.get_abstract_mesh()
    if not context_mesh.empty:
        return context_mesh
    return next((mesh for mesh in meshes if not mesh.empty), context_mesh)


def get_target(arrays: Any = ()) -> Target:
    """The devices of `get_mesh(arrays)`, or else JAX's default device."""
    abstract_device = get_mesh(arrays).abstract_device
    if abstract_device is None:
        return describe_device(backend.get_default_device())
    return describe_device(find_local_device(abstract_device.device_kind) or abstract_device)


def get_platform() -> str:
    """That of the context's mesh, or else of the default device: `cpu`, `gpu` or `tpu`."""
    return get_target().platform


def describe_device(device: Any) -> Target:
    """Takes a `jax.Device` or an abstract device."""
    platform = "gpu" if device.platform == "cuda" else device.platform
    capability = getattr(device, "compute_capability", "")
    if re.fullmatch(r"\d+\.\d+", capability):  # AMD's are names, such as gfx942.
        return Target(platform, device.device_kind, tuple(map(int, capability.split("."))))
    is_hopper = platform == "gpu" and _HOPPER_NAME.search(device.device_kind)
    return Target(platform, device.device_kind, (9, 0) if is_hopper else None)


def find_local_device(kind: str) -> jax.Device | None:
    """The default device if it is of this kind, or else another of this process that is."""
    candidates = backend.get_default_device(), *jax.local_devices()
    return next((device for device in candidates if device.device_kind == kind), None)


def get_native_kernel(target: Target) -> PallasImplementation | None:
    """The Pallas implementation that the target can run, whether or not it is verified there."""
    if target.platform == "tpu":
        return None if check_vmem_capacity(target) else "mosaic_tpu"
    # wgmma exists on Hopper alone.
    return "mosaic_gpu" if target.compute_capability == (9, 0) else None


def check_vmem_capacity(target: Target) -> str | None:
    """Why this TPU cannot hold the kernels' blocks, if it cannot."""
    from jax.experimental.pallas import tpu as pltpu  # Slow to import.

    from pallas_kernels.tpu_launch import VMEM_LIMIT_BYTES

    device = jax.sharding.AbstractDevice(target.kind, 1, "tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        try:
            capacity = pltpu.get_tpu_info().vmem_capacity_bytes
        except ValueError:
            return f"needs the VMEM capacity of {target.kind}, which this JAX does not know"
    if capacity >= VMEM_LIMIT_BYTES:
        return None
    return f"needs {VMEM_LIMIT_BYTES >> 20} MiB of VMEM, and {target.kind} has {capacity >> 20} MiB"
