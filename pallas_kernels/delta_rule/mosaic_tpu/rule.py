"""What a recurrence gives the chunked pipeline, which runs the gated delta rule and `ssd`."""

from typing import ClassVar, NamedTuple, Protocol

from jax import Array

from pallas_kernels.tpu_launch import LANES

CHUNK = LANES


class Tokens[T](NamedTuple):
    """The per-token inputs, or their gradients, refs or layouts.

    As tiles, q and k are [key heads, C, K], v is [bundles, C, width], and g and beta are rows
    [heads, 1, C].
    """

    q: T
    k: T
    v: T
    g: T
    beta: T


class Step(NamedTuple):
    """What one grid step works on. A bundle is value heads that lie side by side in the lanes."""

    key_heads: int
    bundles: int
    heads: int
    key_size: int
    width: int


class Chunk(Protocol):
    """What a chunk's tokens determine before any state enters. States are [bundles, K, width]."""

    def inverse(self) -> Array | None:
        """Returns the matrix that both passes need, if the rule has one."""

    def forward(self, state: Array, inverse: Array | None) -> tuple[Array, Array]:
        """Returns the outputs and the state that leaves the chunk."""

    def backward(
        self, state: Array, inverse: Array | None, d_o: Array, d_exit_state: Array
    ) -> tuple[Tokens[Array], Array]:
        """Returns the gradients of the tokens and of the entering state."""


class Rule(Protocol):
    """A hashable description of a recurrence.

    Attributes:
      name: the start of its kernels' names.
      has_inverse: whether its chunks do.
      largest_bundle: the most heads that may share the lanes, a power of two.
    """

    name: ClassVar[str]
    has_inverse: ClassVar[bool]
    largest_bundle: ClassVar[int]

    def chunk(self, tokens: Tokens[Array]) -> Chunk: ...

    def forward_flops(self, step: Step) -> int:
        """MXU work, with every pass counted."""

    def backward_flops(self, step: Step) -> int: ...

    def live_floats(self, step: Step) -> int:
        """A bound on the values that the backward kernel holds at once, if nothing is fused."""
