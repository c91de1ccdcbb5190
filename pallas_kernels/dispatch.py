"""Which implementation of an op runs."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from pallas_kernels import devices, op_call, partitioning, verification
from pallas_kernels.op_call import IMPLEMENTATIONS, Choice, Implementation, OpCall, is_pallas
from pallas_kernels.partitioning import Arrays

OPS: Mapping[str, tuple[Implementation, ...]] = {
    "gated_delta_rule": IMPLEMENTATIONS,
    "delta_product": IMPLEMENTATIONS,
    "dplr": ("reference", "chunked"),
    "ssd": IMPLEMENTATIONS,
    "selective_scan": IMPLEMENTATIONS,
    "diagonal_scan": ("reference", "associative_scan", "chunked"),
    "matrix_scan": ("reference", "associative_scan"),
}


class _Override(NamedTuple):
    implementation: Implementation | None = None
    by_op: tuple[tuple[str, Implementation], ...] = ()
    interpret: bool = False


class Selection(NamedTuple):
    """The implementation that a call of an op was traced with, and why."""

    op: str
    implementation: Implementation
    reason: str


# Part of jit's cache key, so that a function traced under one choice is not reused under another.
_override = jax.make_user_context(default_value=_Override())
_recorded = contextvars.ContextVar[set[Selection] | None]("recorded_selections", default=None)


def use_implementation(
    implementation: Implementation | None = None,
    *,
    interpret: bool = False,
    **by_op: Implementation,
) -> contextlib.AbstractContextManager[None]:
    """Inside this context, calls that name no implementation run this one, or raise.

    An op that has no such implementation makes its own choice, as all do under `None`. A keyword
    sets one op apart: `use_implementation("chunked", ssd="mosaic_tpu")`. With `interpret`, Pallas
    kernels run in their CPU interpreters.
    """
    _check_name("implementation", implementation, IMPLEMENTATIONS)
    for op, name in by_op.items():
        if op not in OPS:
            raise ValueError(f"{op!r} is not an op. Valid: {', '.join(OPS)}.")
        _check_name(f"{op}: implementation", name, OPS[op])
    return _override(_Override(implementation, tuple(by_op.items()), interpret))


def get_context_implementation(op: str) -> Implementation | None:
    """What `use_implementation` has set for this op."""
    return dict(_override.value.by_op).get(op, _override.value.implementation)


@contextlib.contextmanager
def record_selections(selections: set[Selection]) -> Iterator[None]:
    """Adds a `Selection` to the set for each call of an op that is traced inside this context."""
    token = _recorded.set(selections)
    try:
        yield
    finally:
        _recorded.reset(token)


def run(
    call: OpCall,
    arrays: Arrays,
    implementation: Implementation | None,
    interpret: bool,
    *,
    default: Implementation = "chunked",
    unsupported_reason: str | None = None,
    form: tuple[str, Sequence[Implementation]] | None = None,
) -> tuple[Array, Array]:
    """Runs the implementation that the call names, or else the context, or else the best one.

    Args:
      call: the op and its options.
      arrays: its validated arguments.
      implementation: the op's argument.
      interpret: the op's argument.
      default: the XLA form to take.
      unsupported_reason: why the Pallas kernels cannot take these inputs, if they cannot.
      form: a description of these inputs and their implementations, if fewer than the op has.
    """
    title, supported = form or (call.op, OPS[call.op])
    _check_name(f"{title}: implementation", implementation, supported)
    interpret = interpret or _override.value.interpret
    target = devices.get_target(arrays)
    name = implementation or get_context_implementation(call.op)
    if name and name in supported:
        if name == "mosaic_tpu" and target.platform == "tpu" and not interpret:
            unsupported_reason = unsupported_reason or devices.check_vmem_capacity(target)
        if unsupported_reason and is_pallas(name):
            raise ValueError(
                f"implementation={name!r} {unsupported_reason}. 'chunked' has no such limit."
            )
        choice, reason = Choice(name, interpret and is_pallas(name)), "requested"
    elif partitioning.get_axis_sizes(call.signature, arrays)["T"] == 1:
        choice, reason = Choice("reference"), "a single token"
    elif (kernel := devices.get_native_kernel(target)) is None or kernel not in supported:
        choice, reason = Choice(default), f"no Pallas kernel for it on {target.kind}"
    elif unsupported_reason:
        choice, reason = Choice(default), f"{kernel} {unsupported_reason}"
    else:
        passed, reason = verification.get_verdict(call, arrays, kernel, target)
        choice = Choice(kernel, interpret, fallback=default) if passed else Choice(default)
    if (selections := _recorded.get()) is not None:
        selections.add(Selection(call.op, choice.implementation, reason))
    output, state = op_call.execute(call, choice, arrays)
    return output, state


def _check_name(argument: str, name: str | None, supported: Sequence[str]) -> None:
    if name is not None and name not in supported:
        raise ValueError(f"{argument} must be None or one of {', '.join(supported)}; got {name!r}.")
