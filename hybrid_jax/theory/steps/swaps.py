"""A delta-rule layer as slots that trade their contents.

With beta = 2, the key `(e_i - e_j) / √2` swaps rows i and j of the state, and `e_i` writes row i.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from hybrid_jax import mixers
from hybrid_jax.theory.signals import ONE, Signal, join
from hybrid_jax.theory.steps import base
from hybrid_jax.theory.steps.base import GAIN, Changes, Step, Sublayer

_LEVEL = 0.278  # Almost as far as SiLU goes below zero.
_NORM_EPSILON = 1e-5
# A key that has passed through SiLU is short, and its norm's epsilon costs each swap 1.3e-5.
_MOST_TOKENS_WITH_SILU = 2**13


class Ternary(NamedTuple):
    """`plus - minus`, where each is 0 or 1. SiLU treats the two signs differently."""

    plus: Signal
    minus: Signal

    @classmethod
    def by_token(cls, one_hot: Signal, table: np.ndarray) -> "Ternary":
        return cls(one_hot @ (table > 0), one_hot @ (table < 0))

    def before(self, activation: bool, level: float) -> Signal:
        """What comes out as ±`level`."""
        high, low = (_inverse_silu(x) if activation else x for x in (level, -level))
        return high * self.plus + low * self.minus


class Head(NamedTuple):
    """Slots that each hold a vector.

    Attributes:
      keys: for each factor, the slots to swap, or a slot to write, or none.
      values: for each factor, what is written.
      query: 1 on each slot that is read.
      into: where their sum is written.
      queried: how many slots a query reads.
      lit: how many entries of such a sum are ±1, unless all are 0.
    """

    keys: list[Ternary]
    values: list[Ternary]
    query: Signal
    into: Signal
    queried: int = 1
    lit: int = 1


@dataclasses.dataclass(frozen=True)
class Swaps(Step):
    """With `relative`, the slots hold their difference from the contents that they start with.

    No token then has to load them: a swap's value is what it changes of those first contents.
    """

    heads: tuple[Head, ...]
    relative: bool = False

    @property
    def factors(self) -> int:
        return max(len(head.keys) for head in self.heads)

    @property
    def home(self) -> str:
        return "delta_product" if self.factors > 1 else "gated_deltanet"

    @property
    def written(self) -> Signal:
        return join(*(head.into for head in self.heads))

    def needs(self, host: Sublayer) -> Changes | None:
        mixer = host.config
        if not isinstance(mixer, mixers.DeltaRuleConfig) or not mixer.negative_eigenvalues:
            return None
        if self.factors > 1 and not isinstance(mixer, mixers.DeltaProductConfig):
            return None
        shapes = mixer.head_shapes(host.width)
        slots, size = np.max([(len(x.query), len(x.into)) for x in self.heads], axis=0).tolist()
        changes = base.at_least(
            key_size=(shapes.key_size, slots),
            value_size=(shapes.value_size, size),
            factors=(getattr(mixer, "factors", 1), self.factors),
        )
        if shapes.heads < len(self.heads):
            # The default sizes would shrink with more heads.
            changes = {"key_size": shapes.key_size, "value_size": shapes.value_size} | changes
            changes |= {"value_heads": None} if mixer.value_heads else {}
            changes["heads"] = len(self.heads)
        if mixer.activation and host.length > _MOST_TOKENS_WITH_SILU:
            changes["activation"] = False
        return changes

    def fill(self, host: Sublayer) -> None:
        mixer, width, weights = host.config, host.width, host.weights
        shapes, factors = mixer.head_shapes(width), getattr(mixer, "factors", 1)
        heads, key_size, value_heads, value_size = shapes
        q, k, v = np.split(weights["qkv.kernel"], [shapes.keys, (1 + factors) * shapes.keys], 1)
        q, k = q.reshape(width, heads, -1), k.reshape(width, factors, heads, -1)
        v, output = (
            v.reshape(width, factors, value_heads, -1),
            host.view("output.kernel", value_heads, -1, width),
        )
        strengths = weights.get("gates.kernel", weights.get("strength.kernel"))
        assert strengths is not None
        strengths = strengths[:, -factors * value_heads :].reshape(width, factors, -1)
        gate = self._open_gates(host)

        for number, head in enumerate(self.heads):
            own = number * value_heads // heads
            # The output's norm would blow up the rounding errors of a read that should be zero,
            # so relative contents are kept near its epsilon.
            read = (key_size * head.queried) ** -0.5 * (math.sqrt(2) if self.relative else 2)
            faint = math.sqrt(_NORM_EPSILON * value_size / head.lit) / read
            level = min(faint, _LEVEL) if self.relative else _LEVEL
            normed = ((read * level) ** -2 * _NORM_EPSILON + head.lit / value_size) ** -0.5
            base.put(q[:, number], host.reading(GAIN * head.query))
            base.put(output[own], host.writing(head.into) / (normed * gate))
            strengths[:, :, own] = host.reading(-GAIN * ONE)
            for factor, (key, value) in enumerate(zip(head.keys, head.values, strict=True)):
                long = key.before(mixer.activation, _LEVEL if mixer.activation else GAIN)
                base.put(k[:, factor, number], host.reading(long))
                base.put(v[:, factor, own], host.reading(value.before(mixer.activation, level)))
                strengths[:, factor, own] = host.reading(GAIN * (2 * key.plus.sum() - 1))[:, 0]

    def _open_gates(self, host: Sublayer) -> float:
        """Sets what is the same for all heads, and returns the output gate's value."""
        host.skip_convolution()
        host.weights["norm.scale"][:] = 1
        if "log_decay_rate" not in host.weights:
            return 1
        host.weights["log_decay_rate"][:] = base.NEVER_DECAYS
        if isinstance(host.config, mixers.KDAConfig):
            return 0.5  # A sigmoid of zero.
        host.weights["output_gate.kernel"][:] = host.reading(base.OPEN_GATE * ONE)
        return base.silu(base.OPEN_GATE)


def transpositions(targets: np.ndarray) -> list[tuple[int, int]]:
    """The fewest swaps of slots that, in turn, move the content of each slot i to `targets[i]`."""
    bound_for, swaps = targets.tolist(), []
    for slot in range(len(bound_for)):
        while (other := bound_for[slot]) != slot:
            swaps.append((slot, other))
            bound_for[slot], bound_for[other] = bound_for[other], other
    return swaps


def relative_moves(
    symbols: Signal, table: np.ndarray, contents: np.ndarray
) -> tuple[list[Ternary], list[Ternary]]:
    """The keys and values with which each symbol permutes the slots, as its column of `table`."""
    swaps = [transpositions(column) for column in table.T]
    keys = np.zeros((max(1, *map(len, swaps)), *table.T.shape))
    for symbol, own in enumerate(swaps):
        for factor, pair in enumerate(own):
            keys[factor, symbol, list(pair)] = 1, -1
    return (
        [Ternary.by_token(symbols, key) for key in keys],
        [Ternary.by_token(symbols, -key @ contents) for key in keys],
    )


def _inverse_silu(y: float) -> float:
    return y + float(special.lambertw(y * math.exp(-y)).real)
