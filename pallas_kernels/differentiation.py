"""Replaces JAX's errors for derivatives that an implementation lacks with ones that name a fix."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# The identity on tangents. Reverse mode transposes it away, so only forward mode evaluates it.
_reverse_only_p = core.Primitive("reverse_mode_only")


def _raise_type_error(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


_reverse_only_p.def_impl(_raise_type_error)
_reverse_only_p.def_abstract_eval(lambda tangent, *, message: tangent)
mlir.register_lowering(_reverse_only_p, _raise_type_error)
ad.deflinear2(_reverse_only_p, lambda cotangent, _, *, message: [cotangent])
batching.defvectorized(_reverse_only_p)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard_tangent(message: str, x: Array) -> Array:
    return x


@_guard_tangent.defjvp
def _(message: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return primals[0], _reverse_only_p.bind(tangents[0], message=message)


def forbid_forward_mode[T](arrays: T, message: str) -> T:
    """Returns `arrays`. `jax.jvp` through them raises a `TypeError` with this message."""
    return jax.tree.map(
        lambda x: _guard_tangent(message, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, arrays
    )


@jax.custom_jvp
def forbid_differentiation[T](arrays: T) -> T:
    """For the inputs of a kernel's passes, which only a second derivative differentiates."""
    return arrays


@forbid_differentiation.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "The Pallas kernels have no second derivatives. Pass implementation='chunked', or trace "
        "inside pallas_kernels.use_implementation('chunked')."
    )
