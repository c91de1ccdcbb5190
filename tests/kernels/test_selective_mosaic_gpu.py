"""The Hopper kernels of `selective_scan`: values in the interpreter, and H100 machine code.

This prints the tables of docs/hopper_selective_scan.md:

    python -m tests.kernels.test_selective_mosaic_gpu
"""

import collections
import dataclasses
import functools
import math
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

import pallas_kernels as pk
from pallas_kernels.selective.mosaic_gpu import pieces
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK
from pallas_kernels.selective.mosaic_gpu.sums import RUN
from tests.kernels import h100, suite
from tests.kernels.test_state_space import SelectiveSuite


@pytest.mark.mosaic_gpu
class Test_mosaic_gpu(SelectiveSuite):
    implementation = "mosaic_gpu"
    thorough = tuple(
        name
        for name in dir(SelectiveSuite)
        if name.startswith("test_") and name != "test_values_and_every_gradient"
    )


@pytest.mark.thorough
@pytest.mark.mosaic_gpu
class TestBfloat16_mosaic_gpu(SelectiveSuite):
    implementation, dtype = "mosaic_gpu", "bfloat16"


@pytest.fixture
def no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("dtype", "batch"), [("bfloat16", 1), pytest.param("float32", 2, marks=pytest.mark.thorough)]
)
@pytest.mark.mosaic_gpu
def test_split_rows_match_the_token_loop(monkeypatch, no_races, dtype, batch):
    """Two bands, and three pieces of which the last is short and overhangs the row.

    The first piece holds a reset, and padding lies across its end.
    """
    monkeypatch.setattr(pieces, "chunks_in_each", lambda blocks, row_chunks: 2)
    checks = Test_mosaic_gpu()
    checks.dtype = dtype
    arrays = checks.draw(batch=batch, length=4 * CHUNK + 3, heads=72, key_size=16)
    arrays["A"] *= 0.1  # So that the state outlasts a piece.
    ids = np.zeros((batch, 4 * CHUNK + 3), np.int32)
    ids[0] = np.repeat([1, 0, -1, 0], [5, 2 * CHUNK - 7, 4, 2 * CHUNK + 1])
    checks.check(arrays, ids)


@pytest.mark.thorough
@pytest.mark.mosaic_gpu
def test_ensemble_with_rates_of_its_own_and_two_layers_of_states(no_races):
    checks = Test_mosaic_gpu()
    arrays, cotangents = checks.prepare(checks.draw(batch=1, length=20, key_size=20))
    rates = jnp.stack([arrays["A"], 0.1 * arrays["A"]])
    run = jax.vmap(lambda A: suite.both_passes(checks.op, arrays | {"A": A}, cotangents, None, ()))
    actual = jax.device_get(run(rates))
    for index, A in enumerate(rates):
        expected = checks.oracle(arrays | {"A": A}, cotangents)
        checks.assert_close({name: x[index] for name, x in actual.items()}, expected)


@pytest.mark.thorough
@pytest.mark.mosaic_gpu
def test_float16_inputs_with_float32_steps(no_races):
    checks = TestBfloat16_mosaic_gpu()
    arrays, (d_y, d_state) = checks.prepare(checks.draw(batch=1, length=20))
    arrays |= {"x": arrays["x"].astype(jnp.float16), "dt": arrays["dt"].astype(jnp.float32)}
    cotangents = (d_y.astype(jnp.float16), d_state)
    actual = suite.both_passes(checks.op, arrays, cotangents, None, ())
    assert (actual["o"].dtype, actual["d_dt"].dtype) == (jnp.float16, jnp.float32)
    checks.assert_close(actual, checks.oracle(arrays, cotangents))


@pytest.mark.parametrize(
    ("blocks", "length", "expected"),
    [(32, 32768, 8), (32, 32767, 8), (256, 4096, 1), (128, 4096, 1), (1, 512, 1)],
)
def test_only_long_rows_that_leave_the_chip_idle_are_split(blocks, length, expected):
    chunks = math.ceil(length / CHUNK)
    assert math.ceil(chunks / pieces.chunks_in_each(blocks, chunks)) == expected


@dataclasses.dataclass(frozen=True)
class Target:
    batch: int
    length: int
    channels: int
    state_size: int = 16
    dtype: str = "bfloat16"  # Of x and dt.
    packed: bool = False

    def __str__(self):
        sizes = " × ".join(map(str, dataclasses.astuple(self)[:4]))
        return sizes + ", float32" * (self.dtype == "float32") + ", packed" * self.packed

    @property
    def arrays(self):
        """The ids; and x, dt, A, B and C."""
        tokens = (self.batch, self.length)
        x = jax.ShapeDtypeStruct((*tokens, self.channels), self.dtype)
        A = jax.ShapeDtypeStruct((self.channels, self.state_size), jnp.float32)
        B = jax.ShapeDtypeStruct((*tokens, self.state_size), jnp.float32)
        return jax.ShapeDtypeStruct(tokens, jnp.int32) if self.packed else None, (x, x, A, B, B)

    @property
    def every_state(self):
        """The bytes of a float32 array `[B,T,D,N]`."""
        return 4 * self.batch * self.length * self.channels * self.state_size

    @property
    def floor(self):
        """The bytes of both passes' inputs and outputs, without the states."""
        sizes = [x.size * x.dtype.itemsize for x in self.arrays[1]]
        return 3 * sum(sizes) + 2 * sizes[0]


def both_passes(segment_ids, arrays):
    op = functools.partial(pk.selective_scan, segment_ids=segment_ids, implementation="mosaic_gpu")
    return h100.both_passes(op, *arrays)


def kernel_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "mpmd_map":
            yield equation
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from kernel_calls(inner)


def shared_bytes(jaxpr):
    """Mosaic starts each buffer at a multiple of 1,024 bytes."""
    (scope,) = (x for x in jaxpr.eqns if x.primitive.name == "run_scoped")
    buffers = [x.aval for x in scope.params["jaxpr"].invars]
    return sum(math.ceil(x.size * getattr(x.dtype, "itemsize", 8) / 1024) * 1024 for x in buffers)


def instructions_per_update(sass):
    """In the loop over chunks, in which a thread updates 8 states for each token."""
    opcodes, labels, loops = [], {}, []
    for label, opcode, operands in re.findall(
        r"^(?:(\.L_x_\d+):|\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)(.*);)", sass, re.MULTILINE
    ):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode == "BRA" and (target := re.search(r"\.L_x_\d+", operands)[0]) in labels:
            loops.append(collections.Counter(opcodes[labels[target] :]))
    # The backward kernel's loop over runs ends first, and is inside the other.
    *inner, outer = (loop for loop in loops if loop["MUFU.EX2"] and not loop["EXIT"])
    total = outer.total() + sum(loop.total() for loop in inner) * (CHUNK // RUN - 1)
    return total / (8 * CHUNK)


@dataclasses.dataclass(frozen=True)
class Compiled:
    report: h100.Report
    shared_bytes: dict[str, int]
    instructions: dict[str, float]

    @property
    def moved_bytes(self):
        return sum(self.report.xla_bytes) + sum(x.bytes for x in self.report.traffic)


def compile_for_h100(target):
    """Call it in a fresh process."""
    os.environ["MOSAIC_GPU_DUMP_SASS"] = "1"
    logs, with_output = [], h100.with_output

    def keep_log(function):
        result, log = with_output(function)
        logs.append(log)
        return result, log

    with mock.patch.object(h100, "with_output", keep_log):
        report = h100.report(both_passes, *target.arrays)
    listings = re.findall(r"^\.text\.(\w+)_mosaic_gpu_kernel:(.*?)^//--", logs[0], re.M | re.S)
    calls = kernel_calls(jax.make_jaxpr(both_passes)(*target.arrays).jaxpr)
    return Compiled(
        report,
        {call.params["name"]: shared_bytes(call.params["jaxprs"][0]) for call in calls},
        {name: instructions_per_update(sass) for name, sass in listings},
    )


def compile_afresh(target):
    with h100.fresh_process() as process:
        return process.submit(compile_for_h100, target).result()


WHOLE = ("forward", "backward")
SPLIT = ("summary", "forward", "reverse_summary", "backward")
INSTRUCTION_LIMITS = {"summary": 6, "forward": 9, "reverse_summary": 6, "backward": 22.5}
HALF_OF_SHARED_MEMORY = 233472 // 2 - 1024  # The driver keeps some for each block.

# The kernels, the least blocks, and the most traffic over the floor and memory over `every_state`.
TARGETS = {
    Target(8, 4096, 2048): (WHOLE, 256, 2.1, 0.1),
    Target(8, 4096, 2048, packed=True): (WHOLE, 256, 3.2, 0.17),
    Target(1, 32768, 2048): (SPLIT, 256, 2.8, 0.1),
    Target(2, 4096, 8192): (WHOLE, 256, 2.1, 0.1),
    Target(32, 512, 512): (WHOLE, 256, 2.1, 0.1),
    Target(64, 100, 48, dtype="float32"): (WHOLE, 64, 3.7, 0.65),
    Target(2, 4095, 2048, 64, "float32", packed=True): (WHOLE, 256, 9.2, 0.3),
}
# From JAX 0.12, XLA no longer stores temporaries in the buffers of later outputs.
MEMORY_FROM_JAX_0_12 = {
    Target(8, 4096, 2048, packed=True): 0.23,
    Target(64, 100, 48, dtype="float32"): 0.7,
    Target(2, 4095, 2048, 64, "float32", packed=True): 0.32,
}
DEFAULT_TARGET = Target(1, 32768, 2048)  # It has every kernel.


@pytest.mark.compiles_kernels
@pytest.mark.skipif(not h100.has_cuda_plugin(), reason="JAX's CUDA plugin is not installed")
@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=[pytest.mark.thorough] * (x != DEFAULT_TARGET)) for x in TARGETS],
    ids=lambda target: str(target).replace(" × ", "x"),
)
def test_machine_code_traffic_and_memory_at_a_target(target):
    names, blocks, traffic, memory = TARGETS[target]
    if jax.__version_info__ >= (0, 12):
        memory = MEMORY_FROM_JAX_0_12.get(target, memory)
    compiled = compile_afresh(target)
    code = {kernel.name: kernel for kernel in compiled.report.kernels}
    for name, kernel in zip(names, compiled.report.traffic, strict=True):
        assert kernel.name == f"selective_scan_{name}"
        assert kernel.blocks >= blocks, kernel
        assert 1 <= kernel.lead < 4, kernel
        assert code[kernel.name].spilled_bytes == 0, code[kernel.name]
        assert 0 < compiled.shared_bytes[kernel.name] <= HALF_OF_SHARED_MEMORY
        assert 4 < compiled.instructions[kernel.name] <= INSTRUCTION_LIMITS[name]
    assert 1 < compiled.moved_bytes / target.floor <= traffic
    assert compiled.report.temporary_bytes <= memory * target.every_state


@pytest.mark.parametrize(("channels", "stored_length"), [(64, 112), (128, 100)])
def test_no_contiguous_store_overhangs_a_row(channels, stored_length):
    """The chip would write into the next row. The interpreter clips every store."""
    jaxpr = jax.make_jaxpr(both_passes)(*Target(2, 100, channels).arrays).jaxpr
    forward, backward = kernel_calls(jaxpr)
    y, d_x, d_dt, shares = (x.aval for x in (forward.outvars[0], *backward.outvars[:3]))
    assert y.shape == d_x.shape == d_dt.shape == (2, stored_length, channels)
    assert shares.shape[2] == 112


def main():
    rows, totals = [], []
    for target in TARGETS:
        compiled = compile_afresh(target)
        code = {kernel.name: kernel for kernel in compiled.report.kernels}
        for index, kernel in enumerate(compiled.report.traffic):
            name = kernel.name
            rows.append(
                f"| {'' if index else target} | {name.removeprefix('selective_scan_')} "
                f"| {kernel.blocks} | {code[name].registers[0]} | {code[name].spilled_bytes} "
                f"| {compiled.shared_bytes[name] // 1024} | {kernel.lead:.1f} "
                f"| {compiled.instructions[name]:.1f} |"
            )
        moved, memory = compiled.moved_bytes, compiled.report.temporary_bytes
        totals.append(
            f"| {target} | {moved / 1e6:.0f} ({moved / target.floor:.2f}×) "
            f"| {sum(compiled.report.xla_bytes) / 1e6:.0f} "
            f"| {memory / 1e6:.1f} ({memory / target.every_state:.3f}) |"
        )
    print(*rows, "", *totals, sep="\n")


if __name__ == "__main__":
    main()
