"""Compiles and times the forward and backward pass of a JAX function."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hybrid_jax.checks import timing
from hybrid_jax.checks.cases import Case


def on_device(case: Case) -> tuple[dict[str, Array], Array | None]:
    """A case's arrays, and its segment ids."""
    arrays = {name: jnp.asarray(x).astype(case.dtype_of(name)) for name, x in case.arrays().items()}
    return arrays, jax.tree.map(jnp.asarray, case.segment_ids())


def both_passes(
    function: Callable[..., dict[str, Array]], arrays: dict[str, Any], *constants: Any
) -> dict[str, Any]:
    """The function's results, and the gradients that `arrays["d_o"]` gives through result `o`."""

    def forward(inputs: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        results = function(*constants, **inputs)
        return results["o"], results

    inputs = {name: x for name, x in arrays.items() if name != "d_o"}
    _, pullback, results = jax.vjp(forward, inputs, has_aux=True)
    return results | {f"d_{name}": x for name, x in pullback(arrays["d_o"])[0].items()}


def compile_both_passes(
    function: Callable[..., dict[str, Array]], arrays: dict[str, Any], *constants: Any
) -> jax.stages.Compiled:
    return jax.jit(both_passes, static_argnums=0).lower(function, arrays, *constants).compile()


def measure(
    function: Callable[..., dict[str, Array]],
    arrays: dict[str, Any],
    *constants: Any,
    profile: Callable[[Callable[[], Any]], Mapping[str, float] | None] = lambda call: None,
) -> tuple[dict[str, Any], timing.Cost]:
    """The results of `both_passes`, and what it costs. The compiler accounts for the memory.

    `profile` takes the warm call, and returns `Cost.kernel_seconds`.
    """
    started = time.perf_counter()
    compiled = compile_both_passes(function, arrays, *constants)
    compile_seconds = time.perf_counter() - started
    results = jax.block_until_ready(compiled(arrays, *constants))
    seconds = timing.seconds(lambda: compiled(arrays, *constants), jax.block_until_ready)
    memory: Any = compiled.memory_analysis()
    peak_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    kernel_seconds = profile(lambda: compiled(arrays, *constants))
    return results, timing.Cost(seconds, compile_seconds, peak_bytes, kernel_seconds)
