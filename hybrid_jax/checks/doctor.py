"""`hybrid-jax doctor`: checks and times every kernel on each kind of device attached."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from hybrid_jax.checks import accuracy, cases, oracles, passes
from hybrid_jax.checks.cases import AttentionCase, Case, DeltaCase
from hybrid_jax.mixers import attention_backends
from pallas_kernels import devices, op_call

_ROW = "{:38}{:52}{:>8}{:>10}{:>10}{:>11}  {}"
_HEADINGS = ("Kernel", "B×T×H×K/V", "Error", "Gradient", "ms", "Compile, s", "")
_CHIPS = {"mosaic_gpu": "a Hopper GPU", "mosaic_tpu": "a TPU"}

# Where the dtype is blank, it is that of the implementation.
_SMALL = (
    DeltaCase(2, 300, 4, 64, 64, "", packed=True),
    DeltaCase(1, 1024, 2, 128, 128, "", keys="swaps"),
    DeltaCase(1, 1024, 2, 128, 128, "", keys="similar"),
    DeltaCase(2, 65, 3, 96, 192, ""),
    DeltaCase(8, 100, 4, 16, 16, "", decay=False),
    cases.ChannelGateCase(2, 300, 4, 64, 64, "", packed=True),
    cases.ChannelGateCase(1, 1024, 2, 128, 128, "", keys="swaps"),
    cases.ProductCase(2, 150, 4, 64, 64, "", packed=True),
    cases.ProductCase(1, 256, 2, 128, 128, "", keys="swaps", factors=4),
    cases.LowRankCase(2, 300, 4, 64, 64, "", packed=True),
    cases.DualCase(2, 300, 8, 128, 64, "", packed=True, group=4),
    cases.DualCase(8, 65, 1, 1, 8, ""),
    cases.SelectiveCase(2, 300, 200, 16, 1, "", packed=True),
    cases.SelectiveCase(8, 65, 8, 1, 1, "float32"),
    cases.DiagonalCase(2, 300, 24, 16, 1, "", packed=True),
    cases.DiagonalCase(2, 1000, 4, 16, 1, "complex64"),
    cases.MatrixCase(2, 300, 2, 16, 1, "", packed=True),
)
# A long lone row can take another path through a Pallas kernel.
_AS_IN_TRAINING = (
    *(DeltaCase(rows, 32768 // rows, 16, 128, 128, "bfloat16") for rows in (8, 1)),
    cases.ProductCase(4, 4096, 16, 128, 128, "bfloat16"),
    *(cases.DualCase(rows, 32768 // rows, 32, 128, 64, "bfloat16", group=32) for rows in (8, 1)),
    *(cases.SelectiveCase(rows, 32768 // rows, 2048, 16, 1, "bfloat16") for rows in (8, 1)),
)


class Check(NamedTuple):
    kernel: str
    function: Callable[..., dict[str, Array]]
    case: Case


def run() -> int:
    """Prints a row for each check as it ends, and returns how many failed."""
    failures, expected = 0, functools.cache(oracles.expected)
    for device in {device.device_kind: device for device in jax.local_devices()}.values():
        print(f"{device.device_kind}, JAX {jax.__version__}")
        print("Relative errors against float64, and the time of both passes.\n")
        print(_ROW.format(*_HEADINGS).rstrip())
        with jax.default_device(device):
            for check in checks(device):
                failures += not _passes(check, expected(check.case))
        for name in _CHIPS.keys() - {devices.get_native_kernel(devices.describe_device(device))}:
            print(f"Not run: {name}, which needs {_CHIPS[name]}.")
    print(f"\n{failures} checks failed." if failures else "\nEvery check passed.")
    return failures


def checks(device: jax.Device) -> Iterator[Check]:
    """Pallas kernels come last, because a faulty one can leave the device unusable."""
    accelerated = device.platform != "cpu"
    for op, offered in pk.OPS.items():
        *others, usual = (name for name in offered if not op_call.is_pallas(name))
        for name in others:
            yield from _op_checks(op, name, "float32")[:1]
        yield from _op_checks(op, usual, "float32")
    for dtype in ["float32"] + ["bfloat16"] * accelerated:
        for window, packed in ((None, False), (100, False), (100, True)):
            attention = AttentionCase(2, 384, 2, 64, 64, dtype, packed, window)
            yield Check("attention", functools.partial(_attention, window), attention)
    if not accelerated:
        return
    yield from (_check("chunked", case) for case in _AS_IN_TRAINING)
    native = devices.get_native_kernel(devices.describe_device(device))
    for op in (op for op, offered in pk.OPS.items() if native in offered):
        assert native is not None
        yield from _op_checks(op, native, "bfloat16")
        yield from (_check(native, case) for case in _AS_IN_TRAINING if case.op == op)


def _op_checks(op: str, name: pk.Implementation, dtype: str) -> list[Check]:
    """The first case is also run in two halves. No Pallas kernel takes a gate for each channel."""
    own = [dataclasses.replace(case, dtype=case.dtype or dtype) for case in _SMALL if case.op == op]
    if name not in pk.OPS["dplr"]:
        own = [case for case in own if not isinstance(case, cases.ChannelGateCase)]
    whole = dataclasses.replace(own[0], packed=False)
    chained = Check(f"{op} {name}, chained", functools.partial(_in_halves, whole, name), whole)
    return [*(_check(name, case) for case in own), chained]


def _check(name: pk.Implementation, case: Case) -> Check:
    return Check(f"{case.op} {name}", functools.partial(recurrence, case, name), case)


def recurrence(
    case: Case, implementation: pk.Implementation | None, segment_ids: Array | None, **arrays: Any
) -> dict[str, Array]:
    o, state = getattr(pk, case.op)(
        **arrays, **case.options, segment_ids=segment_ids, implementation=implementation
    )
    return {"o": o, "state": state}


def _in_halves(
    case: Case, name: pk.Implementation, segment_ids: None, **arrays: Array
) -> dict[str, Array]:
    """Values and gradients then pass through the state between two calls."""
    early, late = (
        {
            n: jnp.split(x, 2, axis=1)[half] if "T" in case.letters(n) else x
            for n, x in arrays.items()
        }
        for half in range(2)
    )
    first = recurrence(case, name, None, **early)
    second = recurrence(case, name, None, **late, initial_state=first["state"])
    return second | {"o": jnp.concatenate([first["o"], second["o"]], axis=1)}


def _attention(
    window: int | None, segment_ids: Array | None, q: Array, k: Array, v: Array
) -> dict[str, Array]:
    return {"o": attention_backends.causal(q, k, v, window, segment_ids)}


def _passes(check: Check, expected: oracles.Results) -> bool:
    kernel, function, case = check
    row = functools.partial(_ROW.format, kernel, f"{case.title}, {case.dtype}")
    try:
        results, cost = passes.measure(function, *passes.on_device(case))
    except Exception as error:  # The kernel may never have met this compiler.
        print(row(*"----", f"FAILED: {type(error).__name__}: {error}"), flush=True)
        return False
    errors = accuracy.relative_errors(case.checked(results), expected)
    faults = [
        f"{name} is off by {errors[name]:.2g}, past {case.limit(name):g}"
        for name in case.past_limit(errors)
    ]
    worst = (f"{accuracy.worst(errors, gradients=kind):.1e}" for kind in (False, True))
    verdict = f"FAILED: {'; '.join(faults)}" if faults else "ok"
    print(
        row(*worst, f"{cost.seconds * 1e3:.2f}", f"{cost.compile_seconds:.1f}", verdict), flush=True
    )
    return not faults
