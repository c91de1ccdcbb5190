"""An MLP as a layer of rectifiers."""

import dataclasses
import math

from hybrid_jax.theory.signals import ONE, Signal, join
from hybrid_jax.theory.steps.base import GAIN, Changes, Step, Sublayer


@dataclasses.dataclass(frozen=True)
class Rectifiers(Step):
    """Writes `max(0, unit)` for each unit, which must be 0 or at least 1 away from it."""

    units: Signal
    into: Signal
    home = "mlp"

    @classmethod
    def thresholds(cls, conditions: Signal, into: Signal) -> "Rectifiers":
        """Writes 1 for a condition above 3/4, and 0 for one below 1/4, so that errors end here."""
        return cls(join(4 * conditions - 1, 4 * conditions - 3), join(into, -into) * 0.5)

    @property
    def written(self) -> Signal:
        return self.into

    def needs(self, host: Sublayer) -> Changes:
        block, changes = host.config, Changes()
        if block.mlp == "none":
            changes["mlp"] = "plain"
        if block.mlp_activation == "squared_relu":
            changes["mlp_activation"] = "relu"
        if round(host.width * block.mlp_expansion) < len(self.units):
            changes["mlp_expansion"] = math.ceil(len(self.units) / host.width)
        return changes

    def fill(self, host: Sublayer) -> None:
        gated = host.config.mlp == "gated"
        host.put("gate.kernel" if gated else "up.kernel", host.reading(GAIN * self.units))
        if gated:
            host.weights["up.kernel"][:] = host.reading(ONE)
        host.put("down.kernel", host.writing(self.into) / GAIN)
