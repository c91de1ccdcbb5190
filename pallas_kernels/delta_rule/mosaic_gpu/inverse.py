"""The kernel that finds T for every chunk in parallel, and the packed form in which T is kept.

At beta = 2 on similar keys, T's entries alternate in sign and its products cancel, so bfloat16 is
too coarse for it. One tile holds two parts: the high part in its lower triangle, and the
transposed low part above the diagonal.
"""

import operator

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import chunk, padding, tiles, triangular
from pallas_kernels.delta_rule.mosaic_gpu.chunk import Gates
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Stream, sending

_CHUNKS_PER_BLOCK = 4
_GOLDEN_STEP = 40503  # 2¹⁶ over the golden ratio: its multiples cover 16 bits evenly.


def invert_chunks(
    plan: Plan, k: Array, g: Array, beta: Array, padding_bits: Array | None
) -> tuple[Array, Array]:
    """The packed T and the table of `Gates` of every chunk."""
    outputs = (
        plan.per_head(plan.chunks, CHUNK, CHUNK, dtype=jnp.bfloat16),
        plan.per_head(plan.chunks, len(Gates._fields), CHUNK, dtype=jnp.float32),
    )
    vector = plgpu.SMEM((2, CHUNK), jnp.float32)
    scratch = {
        "loads": Stream.scratch(plan.buffer(2, CHUNK, plan.key_size), vector, vector),
        "table": chunk.table_buffer(Gates._fields),
        "stacks": {width: triangular.stack_buffer(width) for width in triangular.STACK_WIDTHS},
        "outgoing": tiles.operand_buffer(CHUNK, CHUNK, line=CHUNK),
    }
    parts = pl.cdiv(plan.chunks, _CHUNKS_PER_BLOCK)
    inputs = (k, g, beta, padding_bits)
    return launch(plan, "inverse", _kernel, inputs, outputs, scratch, parts=parts, warpgroups=1)


def unpack(packed: Ref, transposed_low: Ref) -> None:
    """Moves the low part out, which leaves the high part in `packed`."""
    both = tiles.load_narrow(packed)
    tiles.store_matrix(transposed_low, tiles.keep(tiles.mask(operator.lt), both))
    tiles.store_matrix(packed, tiles.keep(tiles.mask(operator.ge), both))


def _kernel(
    block: Block,
    inputs: tuple[Ref, Ref, Ref, Ref | None],
    outputs: tuple[Ref, Ref],
    *,
    loads: tuple[Ref, list[Ref]],
    table: Ref,
    stacks: dict[int, Ref],
    outgoing: Ref,
) -> None:
    plan = block.plan
    k_gmem, g_gmem, beta_gmem, padding_bits = inputs
    packed_gmem, table_gmem = outputs
    first = block.part * _CHUNKS_PER_BLOCK
    steps = jnp.minimum(plan.chunks - first, _CHUNKS_PER_BLOCK)

    def sources(step: Array) -> list[Ref]:
        vectors = (block.of_head(ref, first + step) for ref in (g_gmem, beta_gmem))
        return [block.key_tokens(k_gmem, first + step), *vectors]

    stream = Stream(sources, steps, *loads)
    stream.start(0)

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        clear_padding = padding.clearer(block, padding_bits, first + step)
        stream.start(step + 1)
        k, g, beta = stream.wait(step)
        clear_padding(k)
        products = plan.matmul((k, k.T))
        gates = _gates(plan, products, g, beta)
        with sending(table, block.of_head(table_gmem, first + step)):
            chunk.store_rows(table, gates)

        stored = Gates(*chunk.rows_of(table))
        coupling = products * chunk.weights(stored, -gates.key_norm, diagonal=False)
        coupling = chunk.times_strength(coupling, stored)
        inverse = triangular.invert(plan, coupling, stacks)
        with sending(outgoing, block.of_head(packed_gmem, first + step)):
            _pack(inverse, (first + step) * CHUNK, outgoing)


def _gates(plan: Plan, key_products: Array, g: Ref, beta: Ref) -> Gates[Array]:
    log_decay = jnp.sum(tiles.keep(tiles.mask(operator.ge), tiles.repeat_as_rows(g)), axis=1)
    key_norm = chunk.inverse_norm(plan, tiles.diagonal(key_products))
    return Gates(log_decay * chunk.LOG2_E, tiles.load_per_row(beta) * key_norm, key_norm)


def _pack(inverse: Array, first_token: Array, buffer: Ref) -> None:
    high = tiles.round_bits(inverse)
    # A repeated key repeats each entry along its diagonal and in every chunk, so errors of
    # rounding to nearest would add up. An offset for each token, then truncation, has no bias.
    token = first_token + tiles.index_along(0)
    offset = (token * _GOLDEN_STEP) & 0xFFFF
    tiles.store_matrix(buffer.T, tiles.round_bits(inverse - high, offset))
    tiles.store_matrix(buffer, high + tiles.load_matrix(buffer))
