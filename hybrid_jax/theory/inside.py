"""What each layer does on one input: its transitions' eigenvalues, or its attention."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from numpy.typing import ArrayLike
from scipy import special

from hybrid_jax import mixers
from hybrid_jax.mixers.layout import Cursor, Layout
from hybrid_jax.mixers.recurrence import RecurrentMixer
from hybrid_jax.model import HybridLM
from hybrid_jax.options import ConfigError

MAX_TOKENS, _MAX_MATRIX = 2048, 1024


class Insides(NamedTuple):
    """By the layer's index. A mixer that is neither attention nor a recurrence is left out.

    Attributes:
      eigenvalues: `[T, count]`, complex.
      attention: `[heads, T, T]`, the weight that each query gives each key.
    """

    eigenvalues: dict[int, np.ndarray]
    attention: dict[int, np.ndarray]


def look_inside(model: HybridLM, tokens: ArrayLike) -> Insides:
    """For one row of tokens.

    A transition is the derivative of a layer's own state by its state a token earlier. For a linear
    recurrence that is its matrix, and for a nonlinear one its linearisation.
    """
    row = np.asarray(tokens)
    if row.ndim != 1 or not 0 < len(row) <= MAX_TOKENS:
        raise ConfigError(f"tokens must be one row of 1 to {MAX_TOKENS} ids; got {row.shape}.")
    if row.min() < 0 or row.max() >= model.config.vocab_size:
        raise ConfigError(f"tokens must be ids below vocab_size={model.config.vocab_size}.")
    insides = Insides({}, {})
    for index, x in enumerate(_mixer_inputs(model, row[None])):
        mixer = model.blocks[index].mixer
        if isinstance(mixer, mixers.Attention):
            insides.attention[index] = _attention(mixer, x)
        elif isinstance(mixer, RecurrentMixer):
            matrices = np.asarray(_transitions(mixer, x))
            if not np.isfinite(matrices).all():
                raise ConfigError(f"The transitions of layer {index} are not finite.")
            eigenvalues = np.linalg.eigvals(matrices).reshape(len(row), -1)
            insides.eigenvalues[index] = eigenvalues.astype(np.complex64)
    return insides


@jax.jit
def _mixer_inputs(model: HybridLM, tokens: Array) -> list[Array]:
    inputs = []
    watched: Any = nnx.clone(model)

    def recording(mixer: mixers.Mixer) -> Callable[..., Any]:
        def call(x: Array, *rest: Any) -> Any:
            inputs.append(x)
            return mixer(x, *rest)

        return call

    for block in watched.blocks:
        block.mixer = recording(block.mixer)
    watched(tokens)
    return inputs


def _attention(mixer: mixers.Attention, x: Float[Array, "1 T width"]) -> np.ndarray:
    length = x.shape[1]
    project = jax.jit(
        lambda mixer: mixer.project(x, None, Layout.of(Cursor.start(1), length, None))
    )
    q, k = (np.asarray(heads[0], np.float32).swapaxes(0, 1) for heads in project(mixer)[:2])
    scores = q @ np.repeat(k, len(q) // len(k), axis=0).mT / math.sqrt(q.shape[-1])
    age = np.arange(length)[:, None] - np.arange(length)
    visible = (age >= 0) & (age < (mixer.config.window or length))
    return special.softmax(np.where(visible, scores, -np.inf), axis=-1)


@jax.jit
def _transitions(mixer: RecurrentMixer, x: Float[Array, "1 T width"]) -> Float[Array, "T n N N"]:
    """Transposed. One probe for each row serves all of a layer's independent blocks at once."""
    shape = mixer.state_shape
    axes = mixer.state_axes or "m" * len(shape)
    mixed = [axis for axis, kind in enumerate(axes) if kind == "m"]
    size = math.prod(shape[axis] for axis in mixed)
    if size > _MAX_MATRIX:
        raise ConfigError(f"A transition of {size} rows is past the limit of {_MAX_MATRIX}.")
    spread = [count if kind == "m" else 1 for count, kind in zip(shape, axes, strict=True)]
    probes = jnp.eye(size, dtype=mixer.state_dtype).reshape(size, 1, *spread)
    distinct = tuple(slice(1) if kind == "=" else slice(None) for kind in axes)

    def step(before: mixers.MixerState, token: Array) -> tuple[mixers.MixerState, Array]:
        def advance(state: Array) -> tuple[Array, mixers.MixerState]:
            after = mixer(token, before._replace(memory=before.memory._replace(state=state)))[1]
            return after.memory.state, after

        _, pull_back, after = jax.vjp(advance, before.memory.state, has_aux=True)
        rows = jax.vmap(pull_back)(jnp.broadcast_to(probes, (size, 1, *shape)))[0][:, 0, *distinct]
        last = jnp.moveaxis(rows, [0, *(axis + 1 for axis in mixed)], range(-1 - len(mixed), 0))
        return after, last.reshape(-1, size, size)

    return jax.lax.scan(step, mixer.init_state(1, x.shape[1]), x.swapaxes(0, 1)[:, None])[1]
