"""Positionwise layers with this library's precision rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from hybrid_jax import parallel
from pallas_kernels import devices

_LECUN_NORMAL = nnx.initializers.lecun_normal()


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round the operands of a float32 matmul unless told not to."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


class Linear(nnx.Linear):
    """Its kernel may be one device's columns, or if it is `closing` a sublayer, its rows."""

    closing = False

    def __call__(self, inputs: Array, out_sharding: Any = None, *, joined: bool = True) -> Array:
        """Unless `joined`, only this device's outputs, which a closing layer can take."""
        axis, (rows, columns) = parallel.axes().features, self.kernel.shape
        if axis is None or (rows, columns) == (self.in_features, self.out_features):
            return super().__call__(inputs, out_sharding)
        inputs = inputs if inputs.shape[-1] == rows else parallel.own_part(inputs, axis, -1)
        operands = (x.astype(self.dtype) for x in (inputs, self.kernel[...]))
        y = jnp.dot(*operands, precision=self.precision)
        y = jax.lax.psum(y, axis) if self.closing else parallel.joined(y, axis, -1) if joined else y
        if self.bias is None:
            return y
        bias = self.bias[...].astype(y.dtype).reshape(*[1] * (y.ndim - 1), -1)
        return y + (bias if bias.shape[-1] == y.shape[-1] else parallel.own_part(bias, axis, -1))


def linear(
    inputs: int,
    outputs: int,
    *,
    use_bias: bool = False,
    closing: bool = False,
    init: nnx.Initializer = _LECUN_NORMAL,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
) -> Linear:
    """Keeps float32 parameters, and computes in `dtype`."""
    layer = Linear(
        inputs,
        outputs,
        use_bias=use_bias,
        kernel_init=init,
        dtype=dtype,
        precision=precision_for(dtype),
        dot_general=_dot_general,
        rngs=rngs,
    )
    layer.closing = closing
    return layer


def per_token(parameter: nnx.Param, *shape: int) -> Array:
    """A vector of parameters, to broadcast against `[B,T,*shape]`.

    Sweeps decay the weights of matrices alone, so a table that must not decay is kept as a vector.
    """
    return parameter[...].reshape(1, 1, *(shape or (-1,)))


def dropout(x: Float[Array, "B ..."], rate: float, key: PRNGKeyArray) -> Array:
    """Takes one key, or one for each row."""
    keys = key if key.ndim else jax.random.split(key, len(x))
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(kept, x / (1 - rate), 0)


def split_heads(x: Float[Array, "B T channels"], *heads: int) -> Array:
    return x.reshape(*x.shape[:2], *heads, -1)


def join_heads(x: Float[Array, "B T ..."]) -> Float[Array, "B T channels"]:
    return jax.lax.collapse(x, 2)


def _dot_general(x: Array, kernel: Array, dimensions: Any, **options: Any) -> Array:
    if devices.get_platform() != "cpu":
        return jax.lax.dot_general(x, kernel, dimensions, **options)
    y = _cpu_product(x.reshape(-1, x.shape[-1]), kernel)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _cpu_product(x: Float[Array, "rows in"], kernel: Float[Array, "in out"]) -> Array:
    return jnp.dot(x, kernel, precision=precision_for(x.dtype))


@_cpu_product.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Written so that the kernel's gradient is a plain product, with the narrow side transposed.

    Left to itself, XLA transposes the wide side and then calls a slower kernel: 1.8 times the time.
    """
    (x, kernel), (dx, d_kernel), keep = primals, tangents, jax.lax.optimization_barrier
    product = functools.partial(jnp.einsum, precision=precision_for(x.dtype))
    if kernel.shape[0] <= kernel.shape[1]:
        by_kernel = product("ir,io->ro", keep(keep(x).T), d_kernel)
    else:
        by_kernel = keep(keep(product("oi,ri->or", keep(d_kernel.T), x)).T)
    return _cpu_product(x, kernel), product("ri,io->ro", dx, kernel) + by_kernel
