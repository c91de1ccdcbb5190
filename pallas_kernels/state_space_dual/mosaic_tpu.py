"""`ssd` as Pallas kernels for TPUs. See docs/tpu.md.

It is a rule of the delta rule's pipeline, with q = C, k = B, v = x and beta = dt, in which the
tokens write U = dt x and erase nothing.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.mosaic_tpu import pipeline, tiles
from pallas_kernels.delta_rule.mosaic_tpu.attention import Attention
from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Step, Tokens


def ssd(
    x: Float[Array, "B T H P"],
    dt: Float[Array, "B T H"],
    g: Float[Array, "B T H"],
    B: Float[Array, "B T G N"],
    C: Float[Array, "B T G N"],
    initial_state: Float[Array, "B H P N"] | None,
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"]]:
    """Returns the outputs and the final state, for inputs that the public op has validated."""
    state = None if initial_state is None else initial_state.swapaxes(2, 3)
    y, state = pipeline.run(DualRule(), Tokens(C, B, x, g, dt), state, interpret=interpret)
    return y, state.swapaxes(2, 3)


class DualChunk:
    """A `rule.Chunk` with no system to solve."""

    def __init__(self, tokens: Tokens[Array]) -> None:
        # Nothing here feeds the outputs' rounding errors back into the state.
        self.attention = Attention(tokens, read=1.0, to_parts=tiles.rounded)
        self.x = tokens.v.astype(jnp.float32)
        self.dt = self.attention.bundles.joined(tiles.as_column(tokens.beta))

    def inverse(self) -> None:
        return None

    def forward(self, state: Array, inverse: Array | None) -> tuple[Array, Array]:
        return self.attention.forward(state, self.dt * self.x)

    def backward(
        self, state: Array, inverse: Array | None, d_o: Array, d_exit_state: Array
    ) -> tuple[Tokens[Array], Array]:
        attention = self.attention
        d = attention.backward(state, self.dt * self.x, d_o, d_exit_state)
        d_dt = tiles.as_row(attention.bundles.row_sums(d.updates * self.x))
        d_g = attention.gate_gradient(d.spans)
        return Tokens(d.q, d.k, self.dt * d.updates, d_g, d_dt), d.state


@dataclasses.dataclass(frozen=True)
class DualRule:
    name: ClassVar[str] = "ssd"
    has_inverse: ClassVar[bool] = False
    largest_bundle: ClassVar[int] = 4

    def chunk(self, tokens: Tokens[Array]) -> DualChunk:
        return DualChunk(tokens)

    def forward_flops(self, step: Step) -> int:
        groups, bundles, heads, keys, width = step
        return 2 * CHUNK * (CHUNK * (groups * keys + heads * width) + 3 * bundles * keys * width)

    def backward_flops(self, step: Step) -> int:
        groups, bundles, heads, keys, width = step
        within_chunk = CHUNK * (3 * groups * keys + heads * (3 * width + 2 * CHUNK))
        return 2 * CHUNK * (within_chunk + (5 * bundles + 2 * heads) * keys * width)

    def live_floats(self, step: Step) -> int:
        groups, bundles, heads, keys, width = step
        per_head, per_bundle = CHUNK * (9 * CHUNK + keys + width), 4 * width * (CHUNK + keys)
        return heads * per_head + bundles * per_bundle + 2 * groups * CHUNK * keys
