"""Compiles a JAX function for an H100 on a machine that has no GPU.

Mosaic GPU kernels go all the way to machine code, so layout, shared-memory and register problems
show up here. Nothing is executed: this proves neither results nor speed. Call `report` in a
`fresh_process`, or run:

    python -m tests.kernels.h100 pallas_kernels:gated_delta_rule --backward \\
        bfloat16:8,4096,16,128 bfloat16:8,4096,16,128 bfloat16:8,4096,16,128 \\
        float32:8,4096,16 float32:8,4096,16 --option implementation=mosaic_gpu

`python -m tests.kernels.targets` prints the same for every shape that the kernels are tuned for.
"""

import argparse
import ast
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import pkgutil
import re
import tempfile

import jax
from jax.experimental import topologies

from tests.kernels import traffic

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: tuple[int, ...]  # For each thread. One count for each role, if they trade some.
    spilled_bytes: int
    wgmma_instructions: int
    serialized_wgmma: bool  # ptxas gave up overlapping the matrix instructions.
    negates_accumulator: bool  # Reported to give zeros on an H100 with JAX 0.11.2.


@dataclasses.dataclass(frozen=True)
class Report:
    kernels: list[Kernel]
    temporary_bytes: int  # Device memory beyond the inputs and outputs.
    traffic: list[traffic.KernelTraffic]
    xla_bytes: tuple[int, int]  # Moved outside the kernels: forward, and backward.


def has_cuda_plugin():
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def fresh_process(device_count=1, **environment):
    """An executor whose JAX sees only the CPU: the CUDA plugin then loads without a driver."""
    return concurrent.futures.ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_set_up_process,
        initargs=(environment, device_count),
    )


def _set_up_process(environment, device_count=1):
    os.environ.update(environment, JAX_PLATFORMS="cpu")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    jax.config.update("jax_enable_compilation_cache", False)  # A cached kernel leaves no log.


def get_devices(count=1):
    """H100s of one host, for which JAX can compile."""
    shape = f"1x1x{count}"
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape).devices


def report(function, *shapes):
    """Compiles `function`. A kernel that this process compiled before is not listed again."""
    device = jax.sharding.make_single_device_sharding(get_devices()[0])
    inputs = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=device), shapes)
    # Dumping to a folder would also write the module after every pass, which doubles the time.
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
    traced = jax.jit(function).trace(*inputs)
    compiled, log = with_output(traced.lower().compile)
    kernels = [_read(log, name) for name in dict.fromkeys(re.findall(r"\.entry (\w+)", log))]
    return Report(
        kernels,
        compiled.memory_analysis().temp_size_in_bytes,
        list(traffic.of_kernels(traced.jaxpr)),
        traffic.of_xla(compiled.as_text()),
    )


def with_output(function):
    """The function's result, and what it printed to standard output from Python or C++."""
    original = os.dup(1)
    with tempfile.TemporaryFile("w+") as file, contextlib.redirect_stdout(file):
        os.dup2(file.fileno(), 1)
        try:
            result = function()
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(original, 1)
            os.close(original)
        file.seek(0)
        return result, file.read()


def _read(log, name):
    ptx = log.split(f".entry {name}(")[1].split(".entry ")[0]
    pattern = rf"properties for {name}\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers"
    spilled_bytes, registers = map(int, re.search(pattern, log).groups())
    accumulators = ",".join(re.findall(r"wgmma.mma_async\S+ \{(.*?)\}", ptx)).split(",")
    negated = re.findall(r"neg.f32\s+%\w+, (%\w+);", ptx)
    return Kernel(
        name=name.removesuffix("_mosaic_gpu_kernel"),
        registers=tuple(map(int, re.findall(r"setmaxnreg\S+\s+(\d+)", ptx))) or (registers,),
        spilled_bytes=spilled_bytes,
        wgmma_instructions=ptx.count("wgmma.mma_async"),
        serialized_wgmma=bool(re.search(rf"serialized.*'{name}'", log)),
        negates_accumulator=not set(accumulators).isdisjoint(negated),
    )


def both_passes(function, *arrays):
    """Uses the results as their own cotangents."""
    results, pullback = jax.vjp(function, *arrays)
    return results, pullback(results)


def _shape(text):
    dtype, sizes = text.split(":")
    return jax.ShapeDtypeStruct(tuple(map(int, sizes.split(","))), jax.numpy.dtype(dtype))


def _option(text):
    name, value = text.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
    return name, value


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("function", type=pkgutil.resolve_name, help="module:name")
    parser.add_argument("shapes", type=_shape, nargs="+", help="dtype:size,size,...")
    parser.add_argument("--option", type=_option, action="append", default=[], help="name=value")
    parser.add_argument("--backward", action="store_true", help="compile the gradient too")
    args = parser.parse_args()
    _set_up_process({})
    function = functools.partial(args.function, **dict(args.option))
    if args.backward:
        function = functools.partial(both_passes, function)
    result = report(function, *args.shapes)
    print(*result.kernels, *result.traffic, sep="\n")
    print(f"moved by XLA: {sum(result.xla_bytes) / 1e6:.1f} MB")
    print(f"temporary memory: {result.temporary_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
