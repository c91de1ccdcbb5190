"""Verifies a Pallas kernel against `chunked` on the attached device, before it is the default."""

import concurrent.futures
import functools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from pallas_kernels import devices, hard_inputs, op_call, partitioning, verdict_cache
from pallas_kernels.devices import PallasImplementation, Target
from pallas_kernels.op_call import Choice, OpCall
from pallas_kernels.partitioning import Arrays
from pallas_kernels.verdict_cache import InconclusiveError, Verdict

# (device kind, JAX version) on which the hardware check passed. docs/kernels.md has the same table.
PROVEN: frozenset[tuple[str, str]] = frozenset()

# Twice the limits of docs/kernels.md, since each of the two results may be off by one limit.
_FLOAT32_TOLERANCE, _16_BIT_TOLERANCE = 2e-4, 4e-2

_logger = logging.getLogger("pallas_kernels")


class _Trial(NamedTuple):
    """What a verdict depends on. `dtypes` has an entry for each argument before the state."""

    call: OpCall
    kernel: PallasImplementation
    device_kind: str
    sizes: tuple[tuple[str, int], ...]
    dtypes: tuple[str, ...]

    def describe(self) -> str:
        sizes = ", ".join(f"{letter}={size}" for letter, size in self.sizes if letter not in "BTGH")
        return f"{self.call.op} ({sizes}, {self.dtypes[0]})"


def get_verdict(
    call: OpCall, arrays: Arrays, kernel: PallasImplementation, target: Target
) -> Verdict:
    """Whether `kernel` may serve this call. A program of several hosts gets one answer on all."""
    if (target.kind, jax.__version__) in PROVEN:
        return Verdict(True, f"proven on {target.kind}")
    sizes = hard_inputs.reduce_sizes(partitioning.get_axis_sizes(call.signature, arrays))
    dtypes = tuple("float32" if x is None else x.dtype.name for x in arrays[:-2])
    trial = _Trial(call, kernel, target.kind, tuple(sorted(sizes.items())), dtypes)
    return _decide(trial, max(devices.get_mesh(arrays).size, jax.local_device_count()))


@functools.cache
def _decide(trial: _Trial, device_count: int) -> Verdict:
    """`device_count` is the size of the program's mesh, if that passes this host's devices."""
    verdict = _run_outside_trace(functools.partial(_verify_locally, trial))
    if jax.process_count() > 1 and device_count > jax.local_device_count():
        verdict = _run_outside_trace(functools.partial(_agree_across_hosts, verdict, device_count))
    if not verdict.passed:
        _logger.warning(
            "%s falls back from %s to XLA: %s", trial.describe(), trial.kernel, verdict.reason
        )
    return verdict


def _run_outside_trace(function: Callable[[], Verdict]) -> Verdict:
    """JAX's traces, meshes and config contexts are local to a thread, so a new one has none."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def _agree_across_hosts(verdict: Verdict, device_count: int) -> Verdict:
    if device_count != jax.device_count():  # Hosts outside the mesh would never answer.
        return Verdict(False, "hosts cannot agree on a verdict for a mesh of only some devices")
    has_passed = multihost_utils.process_allgather(np.asarray(verdict.passed))
    if verdict.passed and not has_passed.all():
        return Verdict(False, f"it failed verification on process {has_passed.argmin()}")
    return verdict


@functools.cache
def _verify_locally(trial: _Trial) -> Verdict:
    key = {"op": trial.call.op, "options": trial.call.options} | trial._asdict()
    del key["call"]
    try:
        return verdict_cache.get_or_verify(key, functools.partial(_compare_with_xla, trial))
    except InconclusiveError as error:
        return Verdict(False, str(error))


def _compare_with_xla(trial: _Trial) -> Verdict:
    device = devices.find_local_device(trial.device_kind)
    if device is None:
        raise InconclusiveError(f"no {trial.device_kind} is attached to verify it on")
    _logger.info("Verifying %s for %s on %s.", trial.kernel, trial.describe(), trial.device_kind)
    arrays, cotangents = hard_inputs.create_inputs(trial.call, dict(trial.sizes), trial.dtypes)
    operands = jax.device_put((arrays, cotangents), device)
    try:
        expected = jax.device_get(_run_both_passes(trial.call, Choice("chunked"), *operands))
    except jax.errors.JaxRuntimeError as error:
        raise InconclusiveError(f"its reference raised {_summarize_error(error)}") from error
    try:
        choice = Choice(trial.kernel, interpret=device.platform == "cpu")
        actual = jax.device_get(_run_both_passes(trial.call, choice, *operands))
    except Exception as error:  # The kernel may never have met this compiler.
        if "RESOURCE_EXHAUSTED: Out of memory" in str(error):
            raise InconclusiveError("the device had no memory left to verify it") from error
        return Verdict(False, f"it raised {_summarize_error(error)}")

    is_float32 = set(trial.dtypes) == {"float32"}
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _16_BIT_TOLERANCE
    for name in expected:
        error_size = _get_worst_row_error(actual[name], expected[name])
        if not error_size <= tolerance:
            return Verdict(False, f"{name} is off by {error_size:.2g}, past {tolerance:g}")
    return Verdict(True, f"verified against chunked on {trial.device_kind}")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_both_passes(
    call: OpCall, choice: Choice, arrays: Arrays, cotangents: Arrays
) -> dict[str, jax.Array]:
    *inputs, segment_ids = arrays
    results, pullback = jax.vjp(
        lambda *x: op_call.execute(call, choice, (*x, segment_ids)), *inputs
    )
    names = (f"the gradient of argument {index}" for index in range(len(inputs)))
    named = zip(("the output", "the state", *names), (*results, *pullback(cotangents)), strict=True)
    return {name: x.astype(jnp.float32) for name, x in named}


def _get_worst_row_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Each row of the batch is one kind of hard input, and their magnitudes differ."""
    row_count = hard_inputs.ROW_COUNT if len(expected) == hard_inputs.ROW_COUNT else 1
    actual, expected = (x.reshape(row_count, -1).astype(np.float64) for x in (actual, expected))
    norms = np.linalg.norm(expected, axis=1).clip(math.ulp(1.0))
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / norms))


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
