"""What all mixers share: explicit state, segments and padding."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hybrid_jax import parallel
from hybrid_jax.explicit_axes import use_auto_axes
from hybrid_jax.mixers.layout import Cursor, Layout
from hybrid_jax.options import NamedOptions, Natural
from pallas_kernels import validation


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixerConfig(NamedOptions):
    """A mixer's own options.

    Attributes:
      conv_size: width of the causal convolution after the input projection; 0 for none.
    """

    family = "mixer"
    conv_size: Natural = 0

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Mixer":
        raise NotImplementedError(f"{type(self).__name__} must define build().")

    def traits(self) -> list[str]:
        """The settings that decide what the mixer can express, for a model's label."""
        return [f"conv {self.conv_size}" if self.conv_size else "no conv"]


class MixerState(NamedTuple):
    cursor: Cursor
    memory: Any


class Mixer(nnx.Module, abc.ABC):
    """A layer from `[B,T,width]` to `[B,T,width]`. Subclasses write `mix` and `init_memory`."""

    def __init__(self, width: int) -> None:
        self.width = width

    @abc.abstractmethod
    def init_memory(self, batch_size: int, max_length: int) -> Any:
        """The arrays that the mixer carries between calls, before any token."""

    @abc.abstractmethod
    def mix(self, x: Float[Array, "B T width"], memory: Any, layout: Layout) -> tuple[Array, Any]:
        """The output and the new memory. `memory` is `None` at the start of a sequence."""

    def with_room(self, memory: Any, max_length: int) -> Any:
        """What a first call returned, in the shapes of `init_memory`. Only a cache differs."""
        return memory

    def init_state(self, batch_size: int, max_length: int) -> MixerState:
        """A state of fixed shape, with room for documents of up to `max_length` tokens."""
        return MixerState(Cursor.start(batch_size), self.init_memory(batch_size, max_length))

    def state_bytes(self, max_length: int) -> int:
        """The size of one row's memory."""
        memory = jax.eval_shape(lambda: self.init_memory(1, max_length))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory))

    @use_auto_axes
    def __call__(
        self,
        x: Float[Array, "B T width"],
        state: MixerState | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T width"], MixerState]:
        """Continues from `state`. Calls chained through the state equal one call.

        Each run of an id in `segment_ids` is its own document. A negative id is padding: its
        output is zero, and other tokens act as if it were not there.
        """
        x = jnp.asarray(x)
        axes = validation.Axes()
        axes.sizes["width"] = self.width
        if state is not None:
            axes.sizes["B"] = len(state.cursor.seen)
        axes.check("x", x, "B T width")
        cursor, memory = state or (Cursor.start(len(x)), None)
        time = parallel.axes().time  # If set, x is a shard, and the ids are whole and not negative.
        if segment_ids is None or time:
            layout = Layout.of(cursor, x.shape[1] * parallel.count(time), segment_ids)
            layout = layout.own_shard(time) if time else layout
            y, memory = self.mix(x, memory, layout)
            return y, MixerState(layout.after, memory)

        segment_ids = jnp.asarray(segment_ids)
        axes.check("segment_ids", segment_ids, "B T", validation.INTEGER_DTYPES)
        # With padding moved to the end, a convolution or a window need not step over it.
        order = jnp.argsort(segment_ids < 0, axis=1, stable=True)
        layout = Layout.of(cursor, x.shape[1], jnp.take_along_axis(segment_ids, order, axis=1))
        real = layout.real[..., None]
        x = jnp.where(real, jnp.take_along_axis(x, order[..., None], axis=1), 0)
        y, memory = self.mix(x, memory, layout)
        y = jnp.take_along_axis(jnp.where(real, y, 0), jnp.argsort(order)[..., None], axis=1)
        return y, MixerState(layout.after, memory)
