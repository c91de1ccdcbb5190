"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), with negative eigenvalues."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybrid_jax.mixers.delta_rule import DeltaRule, DeltaRuleConfig
from hybrid_jax.options import Positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig(DeltaRuleConfig):
    """A gated delta-rule recurrence: constant state, and it can track permutations.

    Attributes:
      max_decay_rate: each head's decay rate starts uniform up to this. Lower remembers longer.
    """

    name = "gated_deltanet"
    max_decay_rate: Positive = 16.0

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "GatedDeltaNet":
        return GatedDeltaNet(width, self, dtype=dtype, rngs=rngs)


class GatedDeltaNet(DeltaRule):
    def __init__(
        self,
        width: int,
        config: GatedDeltaNetConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(width, config, 1, config.max_decay_rate, dtype=dtype, rngs=rngs)
