"""Numbers that a layer can read from the residual stream."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """A vector of affine functions of the stream's channels. It does arithmetic as arrays do.

    As a layer's target, each entry is instead a direction in which to write.

    Attributes:
      matrix: `[channels, entries]`. Channel 0 is the constant 1, and later channels may be absent.
    """

    matrix: np.ndarray
    __array_ufunc__ = None  # Or else an array on the left would take this for a sequence.

    @classmethod
    def of(cls, value: "Signal | ArrayLike") -> "Signal":
        return value if isinstance(value, Signal) else cls(np.array(value, float, ndmin=2))

    def padded(self, channels: int) -> np.ndarray:
        return np.pad(self.matrix, [(0, channels - len(self.matrix)), (0, 0)])

    @property
    def channels(self) -> set[int]:
        return set(np.flatnonzero(self.matrix.any(axis=1)).tolist())

    def sum(self) -> Self:
        return self @ np.ones((len(self), 1))

    def __len__(self) -> int:
        return self.matrix.shape[1]

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        return type(self)(self.matrix[:, [index] if isinstance(index, int) else index])

    def __matmul__(self, matrix: ArrayLike) -> Self:
        return type(self)(self.matrix @ np.asarray(matrix, float))

    def __mul__(self, factor: ArrayLike) -> Self:
        return type(self)(self.matrix * np.asarray(factor, float))

    def __add__(self, other: "Signal | ArrayLike") -> Self:
        other = Signal.of(other)
        channels = max(len(self.matrix), len(other.matrix))
        return type(self)(self.padded(channels) + other.padded(channels))

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: "Signal | ArrayLike") -> Self:
        return self + -Signal.of(other)

    def __rsub__(self, other: ArrayLike) -> Self:
        return -self + other

    __rmul__, __radd__ = __mul__, __add__


ONE = Signal.of(1)


def join(*parts: Signal | ArrayLike) -> Signal:
    signals = [Signal.of(part) for part in parts]
    channels = max(len(signal.matrix) for signal in signals)
    return Signal(np.hstack([signal.padded(channels) for signal in signals]))


def binary(numbers: ArrayLike, count: int) -> np.ndarray:
    """On a new last axis, the bits of numbers below `count`, lowest first."""
    return np.asarray(numbers)[..., None] >> np.arange(max(1, int(count - 1).bit_length())) & 1


def nearest_code(bits: Signal, codes: np.ndarray) -> Signal:
    """A score for each row of `codes`, which falls by 1 for each bit that differs."""
    return (bits - 0.5) @ (2 * codes.T - 1)
