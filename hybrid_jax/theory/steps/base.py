"""What every step shares: a host to fit, and a way to fill in its weights."""

import abc
import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hybrid_jax.theory.signals import Signal

# At this scale float32 cannot tell SiLU, GELU or softplus from ReLU, nor tanh from a step.
GAIN = 32.0
NEVER_DECAYS = -200.0  # The log of a rate that underflows, so that its gate is exactly 1.
OPEN_GATE = 2.0  # The input of an output gate.

Changes = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Sublayer:
    """One mixer's or MLP's weights, all zero at first.

    Attributes:
      config: the mixer's, or for an MLP the block's.
      width: of the residual stream.
      length: of the longest input that it must get right.
      centred: the norm subtracts a mean, which shows in the last channel.
      weights: by dotted name.
    """

    config: Any
    width: int
    length: int
    centred: bool = False
    weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def reading(self, signal: Signal) -> np.ndarray:
        """`[width, entries]`: the kernel that computes `signal`."""
        kernel = signal.padded(self.width)
        if self.centred:
            kernel[-1] = -kernel[1:].sum(axis=0)
        return kernel

    def writing(self, target: Signal) -> np.ndarray:
        """`[entries, width]`."""
        return target.padded(self.width).T

    def view(self, name: str, *shape: int) -> np.ndarray:
        return self.weights[name].reshape(shape)

    def put(self, name: str, block: ArrayLike) -> None:
        put(self.weights[name], block)

    def skip_convolution(self) -> None:
        if "conv.kernel" in self.weights:
            self.weights["conv.kernel"][-1] = 1


class Step(abc.ABC):
    """A sublayer's job in a circuit. It adds its results to the stream."""

    @property
    @abc.abstractmethod
    def home(self) -> str:
        """The name of the mixer that hosts it by default."""

    @property
    @abc.abstractmethod
    def written(self) -> Signal: ...

    @abc.abstractmethod
    def needs(self, host: Sublayer) -> Changes | None:
        """The options to change, or `None` if the host is of the wrong kind."""

    @abc.abstractmethod
    def fill(self, host: Sublayer) -> None: ...


def put(array: np.ndarray, block: ArrayLike) -> None:
    """Sets the array's leading corner."""
    array[tuple(map(slice, np.shape(block)))] = block


def at_least(**sizes: tuple[int, int]) -> Changes:
    """Of options given as (present, needed), those that fall short."""
    return {name: needed for name, (present, needed) in sizes.items() if present < needed}


def silu(x: float) -> float:
    return x / (1 + math.exp(-x))
