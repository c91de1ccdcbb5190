"""`ssd` on Hopper GPUs: the delta rule without erasing, for q, k, v, beta = C, B, x, dt."""

from jax import Array

from pallas_kernels.delta_rule.mosaic_gpu import op
from pallas_kernels.delta_rule.mosaic_gpu.plan import MAX_NARROW_KEYS
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE


def ssd(
    x: Array,
    dt: Array,
    g: Array,
    B: Array,
    C: Array,
    initial_state: Array | None,
    *,
    interpret: bool,
    real: Array | None = None,
) -> tuple[Array, Array]:
    """Where `real` is false, x, B and C may hold anything."""
    batch, length, heads, head_size = x.shape
    *_, groups, state_size = B.shape
    # Two heads of a group can be the lanes of one block, which halves the traffic of B and C.
    paired = head_size <= TILE and state_size <= MAX_NARROW_KEYS and heads // groups % 2 == 0
    joined = heads // 2 if paired else heads

    values = op.pad(x, {3: TILE}).reshape(batch, length, joined, -1)
    if initial_state is not None:
        initial_state = op.pad(initial_state, {2: TILE}).reshape(batch, joined, -1, state_size).mT
    y, state = op.gated_delta_rule(
        *(C, B, values, g, dt, initial_state),
        scale=1.0,
        normalize_qk=False,
        erases=False,
        interpret=interpret,
        real=real,
    )
    y, state = y.reshape(batch, length, heads, -1), state.mT.reshape(batch, heads, -1, state_size)
    return y[..., :head_size], state[:, :, :head_size]
