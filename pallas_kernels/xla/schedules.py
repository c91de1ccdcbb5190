"""How the chunked forms cut a row."""

import math
from typing import NamedTuple

# Elements of a head's vectors in a block: enough to pay for starting each operation.
_ACCELERATOR_BLOCK, _CPU_BLOCK = 2**23, 2**18
_CPU_LONE_CHUNK = 2**13


class Schedule(NamedTuple):
    """How to cut a row. It changes results by rounding alone.

    Attributes:
      chunk_size: tokens in a chunk.
      block_chunks: the most chunks in a block.
    """

    chunk_size: int
    block_chunks: int

    def cut(self, length: int) -> tuple[int, int]:
        """The number of blocks, and of chunks in each. Equal blocks need the least padding."""
        blocks = math.ceil(length / (self.chunk_size * self.block_chunks))
        return blocks, math.ceil(length / (self.chunk_size * blocks))


def for_state(
    platform: str,
    length: int,
    state_shape: tuple[int, ...],
    longest_cpu_chunk: int = 64,
    erases: bool = True,
) -> Schedule:
    """For the ops whose state is a matrix for each head. The chunk size is a power of two.

    An op that only adds to its state does all its products for several chunks at once.
    """
    batch, heads, key_size, value_size = state_shape
    channels = batch * heads * max(key_size, value_size)
    if platform != "cpu":
        return Schedule(64, max(1, _ACCELERATOR_BLOCK // (64 * channels)))
    # Longer chunks pass over a large state less often, but pad a short row more.
    wanted = math.isqrt(key_size * value_size) // (2 if length >= 256 else 4)
    size = min(longest_cpu_chunk, 64 if wanted >= 64 else 32 if wanted >= 32 else 16)
    # A chunk alone stays in the cache. Small ones and tiny states gain more from fewer steps.
    elements = size * channels
    together = size == 16 and (elements < _CPU_LONE_CHUNK or key_size * value_size <= 16 * 16)
    room = _CPU_BLOCK if together else 0 if erases else _CPU_BLOCK // 2
    return Schedule(size, max(1, room // elements))
