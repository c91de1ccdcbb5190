"""The gated delta rule as a rule of the chunked pipeline."""

import dataclasses
from typing import ClassVar

from jaxtyping import Array, Float

from pallas_kernels.delta_rule.mosaic_tpu import pipeline
from pallas_kernels.delta_rule.mosaic_tpu.chunk import DeltaChunk
from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Step, Tokens


def gated_delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T HV V"],
    g: Float[Array, "B T HV"],
    beta: Float[Array, "B T HV"],
    initial_state: Float[Array, "B HV K V"] | None,
    *,
    scale: float,
    normalize_qk: bool,
    interpret: bool,
) -> tuple[Float[Array, "B T HV V"], Float[Array, "B HV K V"]]:
    """Returns the outputs and the final state, for inputs that the public op has validated."""
    rule = DeltaRule(scale, normalize_qk)
    return pipeline.run(rule, Tokens(q, k, v, g, beta), initial_state, interpret=interpret)


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    name: ClassVar[str] = "gated_delta_rule"
    has_inverse: ClassVar[bool] = True
    largest_bundle: ClassVar[int] = 1  # Most of its work is each head's own solve.

    scale: float
    normalize_qk: bool

    def chunk(self, tokens: Tokens[Array]) -> DeltaChunk:
        return DeltaChunk(tokens, scale=self.scale, normalize_qk=self.normalize_qk)

    def forward_flops(self, step: Step) -> int:
        _, _, heads, keys, values = step
        within_chunk = CHUNK * (7 * CHUNK + 2 * keys + 12 * values)
        return 2 * CHUNK * heads * (within_chunk + 6 * keys * values)

    def backward_flops(self, step: Step) -> int:
        _, _, heads, keys, values = step
        within_chunk = CHUNK * (2 * CHUNK + 6 * keys + 24 * values)
        return 2 * CHUNK * heads * (within_chunk + 12 * keys * values)

    def live_floats(self, step: Step) -> int:
        _, _, heads, keys, values = step
        return heads * (CHUNK * (6 * keys + 13 * values + 12 * CHUNK) + 2 * keys * values)
