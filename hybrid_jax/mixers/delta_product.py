"""DeltaProduct (Siems et al., 2025), and DeltaNet: one factor and no gate."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybrid_jax.mixers.delta_rule import DeltaRule, DeltaRuleConfig
from hybrid_jax.options import Positive, Range
from pallas_kernels.delta_rule.api import MAX_FACTORS

_Factors = Annotated[int, Range(f"from 1 to {MAX_FACTORS}", lambda x: 1 <= x <= MAX_FACTORS)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaProductConfig(DeltaRuleConfig):
    """Several delta-rule steps for each token: n - 1 of them can permute n things in any way.

    Attributes:
      factors: the steps for each token.
      max_decay_rate: as in Gated DeltaNet. `None` for no decay and no output gate.
    """

    name = "delta_product"
    factors: _Factors = 2
    max_decay_rate: Positive | None = 16.0

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "DeltaProduct":
        return DeltaProduct(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        gate = "gated" if self.max_decay_rate else "no gate"
        return [f"{self.factors} factors", gate, *super().traits()]


class DeltaProduct(DeltaRule):
    def __init__(
        self,
        width: int,
        config: DeltaProductConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            width, config, config.factors, config.max_decay_rate, dtype=dtype, rngs=rngs
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(DeltaRuleConfig):
    """The delta rule with no gate: it forgets only what a later key overwrites."""

    name = "deltanet"

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "DeltaNet":
        return DeltaNet(width, self, dtype=dtype, rngs=rngs)


class DeltaNet(DeltaRule):
    def __init__(
        self, width: int, config: DeltaNetConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        super().__init__(width, config, 1, None, dtype=dtype, rngs=rngs)
