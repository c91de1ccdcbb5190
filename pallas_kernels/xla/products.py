"""Matrix products for the XLA forms. Leading axes are batch axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import devices

# Also for 16-bit inputs: with a repeated key and beta near 2, rounding errors grow 10,000-fold.
dot = functools.partial(jnp.matmul, precision="highest")


def row_sums(x: Array) -> Array:
    """`x.sum(-1)`. On a CPU, a product sums short rows up to five times faster."""
    return dot(x, np.ones(x.shape[-1], np.float32))


def scale_rows(x: Array, factors: Array) -> Array:
    """`x * factors[..., None]`, whose gradient sums its rows as `row_sums` does."""
    ones = np.ones((1, x.shape[-1]), np.float32)
    return x * jnp.dot(factors[..., None], ones, precision="highest")


def transposed(x: Array) -> Array:
    """`x.mT`, for the left of a product.

    XLA would fold the transpose into the product, which on a CPU then runs on one core, in a
    kernel up to four times slower.
    """
    return jax.lax.optimization_barrier(x.mT) if devices.get_platform() == "cpu" else x.mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def product(left: Array, right: Array, flip_left: bool = False, flip_right: bool = False) -> Array:
    """`dot`, of the transpose where asked. Its gradients too use `transposed`."""
    return dot(transposed(left) if flip_left else left, right.mT if flip_right else right)


def _product_forward(left: Array, right: Array, *flips: bool) -> tuple[Array, tuple[Array, Array]]:
    return product(left, right, *flips), (left, right)


def _product_backward(
    flip_left: bool, flip_right: bool, operands: tuple[Array, Array], d: Array
) -> tuple[Array, Array]:
    left, right = operands
    return (
        product(right, d, flip_right, True)
        if flip_left
        else product(d, right, False, not flip_right),
        product(d, left, True, flip_left) if flip_right else product(left, d, not flip_left, False),
    )


product.defvjp(_product_forward, _product_backward)


def stack(*parts: Array) -> Array:
    """Products with one right operand run faster as one."""
    return jnp.concatenate(parts, axis=-2)


def unstack(x: Array, upper_rows: int) -> list[Array]:
    return jnp.split(x, [upper_rows], axis=-2)
