"""Checks on an op's arguments, made once at its boundary."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

MAX_ELEMENTS = 2**31 - 1
MAX_PALLAS_HEAD_SIZE = 256
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
INTEGER_DTYPES = ("int32", "int64", "int16", "int8", "uint32", "uint16", "uint8")


class Axes:
    """Binds axis letters to sizes, and holds every later argument to them."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def check(
        self, name: str, value: ArrayLike, letters: str, dtypes: Sequence[str] = FLOAT_DTYPES
    ) -> jax.Array:
        if value is None:
            raise TypeError(f"{name} must be an array; got None.")
        array, axes = jnp.asarray(value), letters.split()
        if array.ndim != len(axes) or any(
            self.sizes.get(axis, size) != size for axis, size in zip(axes, array.shape, strict=True)
        ):
            expected = ", ".join(f"{a}={self.sizes[a]}" if a in self.sizes else a for a in axes)
            raise ValueError(f"{name} must have shape [{expected}]; got {array.shape}.")
        if 0 in array.shape:
            raise ValueError(f"{name} must not be empty; got shape {array.shape}.")
        if math.prod(array.shape) > MAX_ELEMENTS:
            raise ValueError(
                f"{name} has shape {array.shape}, past the limit of 2**31 - 1 elements. "
                "Split the batch, or chain pieces of the sequence through initial_state."
            )
        if jnp.dtype(array.dtype).name not in dtypes:
            raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}; got {array.dtype}.")
        self.sizes.update(zip(axes, array.shape, strict=True))
        return array

    def optional(
        self, name: str, value: ArrayLike | None, letters: str, dtypes: Sequence[str] = FLOAT_DTYPES
    ) -> jax.Array | None:
        return None if value is None else self.check(name, value, letters, dtypes)

    def segment_ids(self, value: ArrayLike | None) -> jax.Array | None:
        return self.optional("segment_ids", value, "B T", INTEGER_DTYPES)


def any_axes(count: int) -> str:
    """Letters for the axes that an op treats alike, however many there are."""
    return " ".join(f"D{index}" for index in range(count))


def check_matmul_inputs(names: str, dtype: jnp.dtype, **head_sizes: int) -> str | None:
    """Why the Pallas kernels that are built on matrix products cannot take such inputs."""
    if dtype != jnp.bfloat16:
        return f"takes bfloat16 {names}; got {dtype}"
    if max(head_sizes.values()) > MAX_PALLAS_HEAD_SIZE:
        sizes = ", ".join(f"{letter}={size}" for letter, size in head_sizes.items())
        return f"takes head sizes up to {MAX_PALLAS_HEAD_SIZE}; got {sizes}"
    return None
