"""Inputs on which kernels are checked and timed. A case always draws the same ones.

Axis letters here: B batch, T time, H heads or channels, G groups of heads that share their keys,
K key or state size, V value size, R factors.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from hybrid_jax.checks import accuracy

# Drawing a large tensor takes seconds, so one pool is repeated. Its size is a prime.
_POOL_SIZE = 1_000_003
_MEAN_DOCUMENT_LENGTH, _LEAST_DOCUMENTS = 512, 4
_MOST_CHECKED_ELEMENTS = 2**18


@dataclasses.dataclass(frozen=True)
class Case:
    """An op's arguments, with a gradient `d_o` for its output.

    Attributes:
      op: its name in `pallas_kernels`.
      axes: of each array argument, and of the results `o` and `state`.
      narrow: the arguments that are in `dtype`. The others stay in float32.
      options: the op's other arguments.
      group: heads that share their keys.
    """

    op: ClassVar[str]
    axes: ClassVar[Mapping[str, str]]
    narrow: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    options: ClassVar[Mapping[str, Any]] = {}

    batch: int
    length: int
    heads: int
    key_size: int
    value_size: int
    dtype: str
    packed: bool = False
    _: dataclasses.KW_ONLY
    group: int = 1
    seed: int = 0

    @property
    def sizes(self) -> dict[str, int]:
        tokens = {"B": self.batch, "T": self.length, "H": self.heads, "G": self.heads // self.group}
        return tokens | {"K": self.key_size, "V": self.value_size}

    @property
    def title(self) -> str:
        used = [self.sizes[letter] for letter in "KV" if letter in self.axes["state"]]
        shape = [self.batch, self.length, self.heads, "/".join(map(str, dict.fromkeys(used)))]
        return ", ".join(["×".join(map(str, filter(None, shape))), *self.traits()])

    @property
    def state_tracking(self) -> bool:
        """Whether rounding errors add up along a row, so that the limits are wider."""
        return False

    @property
    def floor_bytes(self) -> int:
        """The least traffic of both passes: inputs are read twice, and all else moves once."""
        moves = dict.fromkeys(self.arguments, 3) | {"o": 2}
        width = {"bfloat16": 2, "float32": 4, "complex64": 8}
        return sum(n * math.prod(self.shape(x)) * width[self.dtype_of(x)] for x, n in moves.items())

    @property
    def arguments(self) -> list[str]:
        return [name for name in self.axes if name not in ("o", "state")]

    def traits(self) -> list[str]:
        return [f"groups of {self.group}"] * (self.group > 1) + ["packed"] * self.packed

    def letters(self, name: str) -> str:
        """The axes of an argument, of a result, or of the gradient of either."""
        return self.axes[name.removeprefix("d_").removeprefix("initial_")]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.sizes[letter] for letter in self.letters(name))

    def dtype_of(self, name: str) -> str:
        return self.dtype if name.removeprefix("d_") in (*self.narrow, "o") else "float32"

    def arrays(self) -> dict[str, np.ndarray]:
        """In 32 bits, and exact in `dtype_of` their name."""
        return {name: self.draw(name) for name in (*self.arguments, "d_o")}

    def draw(self, name: str) -> np.ndarray:
        shape = self.shape(name)
        rows = min(math.prod(shape[:-1]), _pool_rows(shape[-1]))
        rng = np.random.default_rng([self.seed, *name.encode()])
        pool = self._sample(name, rng, (rows, shape[-1]))
        pool = pool.astype(np.complex64 if np.iscomplexobj(pool) else np.float32)
        return np.resize(self._exact(name, pool), shape)

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Some rows along the last axis of this array."""
        return rng.normal(size=shape)

    def _exact(self, name: str, x: np.ndarray) -> np.ndarray:
        return _exact_in_bfloat16(x) if self.dtype_of(name) == "bfloat16" else x

    def segment_ids(self) -> np.ndarray | None:
        """Documents of random lengths, numbered from 0 in each row."""
        if not self.packed:
            return None
        chance = max(1 / _MEAN_DOCUMENT_LENGTH, _LEAST_DOCUMENTS / self.length)
        starts = np.random.default_rng(0).random((self.batch, self.length)) < chance
        starts[:, 0] = False
        return starts.cumsum(axis=1, dtype=np.int32)

    def limit(self, name: str) -> float:
        return accuracy.limit(name, self.dtype, self.state_tracking)

    def past_limit(self, errors: dict[str, float]) -> list[str]:
        """The names of the results that are too far off, or NaN."""
        return [name for name, error in errors.items() if not error <= self.limit(name)]

    def checked(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """What is compared with the oracle: all of a small case, or else its last row and head.

        That leaves out the gradients to which other rows or heads add.
        """
        if math.prod(self.shape("o")) <= _MOST_CHECKED_ELEMENTS:
            return arrays

        def is_own(letters: str) -> bool:
            return "B" in letters and ("H" in letters or ("G" in letters and self.group == 1))

        return {
            name: x[tuple(slice(-1 if axis in "BHG" else 0, None) for axis in self.letters(name))]
            for name, x in arrays.items()
            if not name.startswith("d_") or is_own(self.letters(name))
        }


@dataclasses.dataclass(frozen=True)
class AttentionCase(Case):
    op = "attention"
    axes = dict.fromkeys("qk", "BTHK") | dict.fromkeys("vo", "BTHV") | {"state": "BTHKV"}
    window: int | None = None

    def traits(self) -> list[str]:
        return super().traits() + [f"window {self.window}"] * bool(self.window)


@dataclasses.dataclass(frozen=True)
class DeltaCase(Case):
    """Keys that are not random have beta = 2 and no decay."""

    op = "gated_delta_rule"
    axes: ClassVar = {
        **{"q": "BTGK", "k": "BTGK", "v": "BTHV", "g": "BTH", "beta": "BTH"},
        **{"o": "BTHV", "state": "BHKV"},
    }
    options: ClassVar = {"normalize_qk": True}
    decay: bool = True
    keys: Literal["random", "similar", "swaps", "repeated"] = "random"

    @property
    def state_tracking(self) -> bool:
        return self.keys != "random"

    def traits(self) -> list[str]:
        if self.state_tracking:
            return [*super().traits(), f"{self.keys.removesuffix('s')} keys"]
        return super().traits() + ["no decay"] * (not self.decay)

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        if name == "g":
            return rng.uniform(-0.1, 0, shape) * (self.decay and not self.state_tracking)
        if name == "beta":
            return rng.uniform(2 * self.state_tracking, 2, shape)
        if name == "k" and self.state_tracking:
            return state_tracking_keys(self.keys, shape)
        return rng.normal(size=shape)


@dataclasses.dataclass(frozen=True)
class ChannelGateCase(DeltaCase):
    axes: ClassVar = DeltaCase.axes | {"g": "BTHK"}

    def traits(self) -> list[str]:
        return ["channel gates", *super().traits()]


@dataclasses.dataclass(frozen=True)
class ProductCase(DeltaCase):
    op = "delta_product"
    axes: ClassVar = DeltaCase.axes | {"k": "BTRGK", "v": "BTRHV", "beta": "BTRH"}
    factors: int = 2

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"R": self.factors}

    def traits(self) -> list[str]:
        return [f"{self.factors} factors", *super().traits()]


@dataclasses.dataclass(frozen=True)
class LowRankCase(Case):
    """As in RWKV-7, `a` removes a unit key, and `b` is that key times a rate for each channel."""

    op = "dplr"
    axes = dict.fromkeys("qkabg", "BTHK") | dict.fromkeys("vo", "BTHV") | {"state": "BHKV"}
    narrow = ("q", "k", "v", "a", "b")

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        if name in ("a", "b"):
            removed = unit(np.random.default_rng(self.seed).normal(size=shape))
            return -removed if name == "a" else removed * rng.random(shape)
        return rng.uniform(-0.1, 0, shape) if name == "g" else rng.normal(size=shape)


@dataclasses.dataclass(frozen=True)
class _StateSpaceCase(Case):
    """Steps and rates in the ranges at which Mamba starts."""

    narrow = ("x", "B", "C")

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        if name == "dt":
            return 10 ** rng.uniform(-3, -1, shape)
        return -rng.uniform(1, 16, shape) if name == "A" else rng.normal(size=shape)


@dataclasses.dataclass(frozen=True)
class DualCase(_StateSpaceCase):
    op = "ssd"
    axes: ClassVar = {
        **{"x": "BTHV", "dt": "BTH", "A": "H", "B": "BTGK", "C": "BTGK"},
        **{"o": "BTHV", "state": "BHVK"},
    }


@dataclasses.dataclass(frozen=True)
class SelectiveCase(_StateSpaceCase):
    """A head is one channel, so `value_size` is 1."""

    op = "selective_scan"
    axes: ClassVar = {
        **{"x": "BTH", "dt": "BTH", "A": "HK", "B": "BTK", "C": "BTK"},
        **{"o": "BTH", "state": "BHK"},
    }


@dataclasses.dataclass(frozen=True)
class DiagonalCase(Case):
    """Gates of either sign, or of any phase in complex64. `value_size` is 1."""

    op = "diagonal_scan"
    axes = dict.fromkeys("abo", "BTHK") | {"state": "BHK"}
    narrow = ("a", "b")

    def traits(self) -> list[str]:
        return ["complex"] * (self.dtype == "complex64") + super().traits()

    def dtype_of(self, name: str) -> str:
        return self.dtype if self.dtype == "complex64" else super().dtype_of(name)

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        size = rng.uniform(0.9, 1, shape) if name == "a" else rng.normal(size=shape)
        phase = np.exp(2j * np.pi * rng.random(shape))
        return size * (phase if self.dtype == "complex64" else np.sign(phase.real))


@dataclasses.dataclass(frozen=True)
class MatrixCase(Case):
    """Random transitions that shrink a vector a little on average. `value_size` is 1."""

    op = "matrix_scan"
    axes: ClassVar = {"A": "BTHKK", "b": "BTHK", "o": "BTHK", "state": "BHK"}
    narrow = ("A", "b")

    def _sample(self, name: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return rng.normal(size=shape) * (0.95 * self.key_size**-0.5 if name == "A" else 1)


def state_tracking_keys(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Keys on which rounding errors add up at beta = 2: `repeated`, `similar` or `swaps`."""
    rng = np.random.default_rng(1)
    shared = unit(rng.normal(size=shape[-1]))
    if kind == "repeated":
        return np.broadcast_to(shared, shape)
    if kind == "similar":  # Any two have cosine 0.99.
        return 0.99**0.5 * shared + 0.1 * unit(rng.normal(size=shape))
    slots = np.eye(shape[-1])[:5]
    swaps = np.array([slots[i] - slots[j] for i in range(5) for j in range(i)])
    return unit(swaps)[rng.integers(10, size=shape[:-1])]


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    pool = np.random.default_rng(seed).normal(size=min(math.prod(shape), _POOL_SIZE))
    return np.resize(_exact_in_bfloat16(pool), shape)


def _pool_rows(row_size: int) -> int:
    return _POOL_SIZE // row_size | 1  # Odd, so that it repeats out of step with chunks and heads.


def _exact_in_bfloat16(x: np.ndarray) -> np.ndarray:
    return (x.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
