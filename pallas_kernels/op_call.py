"""One call of an op, and how it is executed once an implementation is chosen."""

import functools
import importlib
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from pallas_kernels import devices, differentiation, partitioning
from pallas_kernels.partitioning import Arrays, Signature

Implementation = Literal["reference", "associative_scan", "chunked", "mosaic_gpu", "mosaic_tpu"]
IMPLEMENTATIONS: tuple[Implementation, ...] = typing.get_args(Implementation)
_WITH_FORWARD_MODE = ("reference", "associative_scan")


def is_pallas(implementation: Implementation) -> bool:
    return implementation.startswith("mosaic")


class Choice(NamedTuple):
    """An implementation to run.

    Attributes:
      implementation: its name.
      interpret: run a Pallas kernel in its interpreter.
      fallback: what to run if the program is lowered for a platform without this kernel.
    """

    implementation: Implementation
    interpret: bool = False
    fallback: Implementation | None = None

    def load(self, package: str, function: str) -> Callable[..., Any]:
        """On demand: the Pallas back ends are slow to import and specific to a platform."""
        module = importlib.import_module(f"pallas_kernels.{package}.{self.implementation}")
        options = {"interpret": self.interpret} if is_pallas(self.implementation) else {}
        return functools.partial(getattr(module, function), **options)


class OpCall(NamedTuple):
    """What is static in a call of an op.

    Attributes:
      op: a key of `dispatch.OPS`.
      function: takes the validated arrays, a `Choice` and `options`, on one shard.
      signature: the axes of those arrays, and of the output and the state.
      options: keyword arguments of `function`.
      create_hard_inputs: for an op with Pallas kernels, maps a random generator and axis sizes to
        the arrays on which they are verified, without the last two: the state and the segment ids.
    """

    op: str
    function: Callable[..., Arrays]
    signature: Signature
    options: tuple[tuple[str, Any], ...] = ()
    create_hard_inputs: Callable[[np.random.Generator, Mapping[str, int]], Arrays] | None = None


@functools.partial(jax.jit, static_argnums=(0, 1))
def execute(call: OpCall, choice: Choice, arrays: Arrays) -> Arrays:
    """The output and the state."""
    if choice.implementation not in _WITH_FORWARD_MODE:
        message = (
            f"{call.op}: implementation={choice.implementation!r} has no forward-mode derivative. "
            "Pass implementation='reference', or trace inside "
            "pallas_kernels.use_implementation('reference')."
        )
        arrays = differentiation.forbid_forward_mode(arrays, message)
    run_choice = functools.partial(_run_choice, call, choice)
    return partitioning.run_on_explicit_shards(run_choice, call.signature, arrays)


def _run_choice(call: OpCall, choice: Choice, arrays: Arrays) -> Arrays:
    if choice.fallback:
        # Arrays that are committed to the CPU of an accelerator's host show no sign of it here.
        platform = devices.LOWERING_PLATFORMS[choice.implementation]
        branches = {platform: choice._replace(fallback=None), "default": Choice(choice.fallback)}
        functions = {name: functools.partial(_run_choice, call, x) for name, x in branches.items()}
        return jax.lax.platform_dependent(arrays, **functions)
    function = functools.partial(call.function, choice=choice, **dict(call.options))
    if not is_pallas(choice.implementation):
        return function(arrays)
    return partitioning.run_on_auto_shards(
        function, call.signature, arrays, has_callbacks=choice.interpret
    )
