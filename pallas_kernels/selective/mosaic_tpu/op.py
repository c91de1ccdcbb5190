"""Lays the op's arrays out for the kernels, and the results back."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.selective.mosaic_tpu import kernels
from pallas_kernels.selective.mosaic_tpu.chunk import Inputs
from pallas_kernels.selective.mosaic_tpu.grid import Grid
from pallas_kernels.tpu_launch import LANES, differentiable, padded
from pallas_kernels.xla.layouts import state_or_zeros

_recurrence = differentiable(kernels.forward, kernels.backward)


def selective_scan(
    x: Float[Array, "B T D"],
    dt: Float[Array, "B T D"],
    A: Float[Array, "D N"],
    B: Float[Array, "B T N"],
    C: Float[Array, "B T N"],
    resets: Float[Array, "B T"] | None,
    initial_state: Float[Array, "B D N"] | None,
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T D"], Float[Array, "B D N"]]:
    """Returns the outputs and the final state, for inputs that the public op has validated."""
    batch, length, channels = x.shape
    state_size = A.shape[1]
    grid = Grid.covering(x.shape, state_size)
    inputs = Inputs(
        x=_channels_along_lanes(grid, x),
        dt=_channels_along_lanes(grid, dt),
        A=padded(A.T, grid.rates().shape),
        B=_tokens_along_lanes(grid, B, grid.state_size),
        C=_tokens_along_lanes(grid, C, grid.state_size),
        resets=None if resets is None else _tokens_along_lanes(grid, resets[..., None], 1),
    )
    state = state_or_zeros(initial_state, (batch, channels, state_size), x)
    state = padded(state.swapaxes(1, 2), grid.state().shape)
    y, state = _recurrence(kernels.Options(grid, interpret), inputs, state)
    return y[:, :length, :channels].astype(x.dtype), state[:, :state_size, :channels].swapaxes(1, 2)


def _channels_along_lanes(grid: Grid, x: Array) -> Array:
    x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)  # A TPU has no float16 vectors.
    return padded(x, grid.tokens(x.dtype).shape)


def _tokens_along_lanes(grid: Grid, x: Array, rows: int) -> Array:
    x = padded(x, (grid.batch, grid.length, rows)).reshape(grid.batch, grid.chunks, -1, rows)
    return padded(x.swapaxes(2, 3), (grid.batch, grid.chunks, rows, LANES))
