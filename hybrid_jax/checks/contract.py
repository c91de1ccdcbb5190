"""What every mixer must do, as a check that also runs on a mixer of your own."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from hybrid_jax import variables
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.mixers import Mixer, MixerConfig, MixerState
from hybrid_jax.options import ConfigError

# Left and inner padding, a one-token document, an id that returns, and a document across padding.
_IDS = np.array(
    [
        [-1] * 3 + [0] * 7 + [5] + [0] * 11 + [-1] * 2,
        [2] * 4 + [-1] * 2 + [2] * 5 + [-3] * 3 + [1] * 10,
    ],
    np.int32,
)
_DOCUMENTS = [
    (0, np.r_[3:10]),
    (0, np.r_[10]),
    (0, np.r_[11:22]),
    (1, np.r_[:4, 6:11]),
    (1, np.r_[14:24]),
]
_ROWS, _LENGTH = _IDS.shape
_CUTS = (1, 6, 11, 13)  # Before the padding ends, on a boundary, and inside padding.
_LIMIT = 1e-4
_STEPS, _RATE = 400, 1e-2


def check_mixer(config: MixerConfig, width: int = 16) -> None:
    """Raises an `AssertionError` that names each promise which this mixer breaks in float32.

    It must be causal. Decoding, chained calls and an ensemble must equal one pass, and packed
    documents each alone, whatever the padding holds. Every parameter must get a finite gradient
    that is not zero, also through the state. And it must learn to recall the previous token.
    It may not assign to its variables. Dropout is disabled in the comparisons.
    """
    start = nnx.jit(lambda: config.build(width, dtype=jnp.float32, rngs=nnx.Rngs(0)))()
    try:
        variables.check_arrays_unchanged(start, lambda x: x(jnp.zeros((_ROWS, _LENGTH, width))))
    except ConfigError as error:
        raise AssertionError(f"{type(config).__name__} breaks the contract. {error}") from error
    start = variables.merge_arrays(start, variables.get_arrays(start))
    faults = [*_faults(start, width), *_learning_faults(start, width)]
    if faults:
        raise AssertionError(f"{type(config).__name__} breaks the contract: {'; '.join(faults)}.")


def _faults(start: Mixer, width: int) -> Iterator[str]:
    rng = np.random.default_rng(0)
    mixer, other = _perturbed(start, rng), _perturbed(start, rng)
    x, d_y = rng.normal(size=(2, _ROWS, _LENGTH, width)).astype(np.float32)
    members = jax.tree.map(lambda *leaves: jnp.stack(leaves), mixer, other)
    whole = np.asarray(_ensemble(members, x))

    def differ(actual: Any, expected: Any) -> bool:
        return not relative_error(actual, expected) <= _LIMIT

    if differ(_decoded(mixer, x), whole[0]) or differ(_decoded(other, x), whole[1]):
        yield "decoding differs from the full pass of an ensemble"

    changed = np.asarray(_ensemble(members, np.where(np.arange(_LENGTH)[:, None] == 13, d_y, x)))
    if differ(changed[:, :, :13], whole[:, :, :13]):
        yield "a token changes earlier outputs"

    alone = np.zeros_like(x)
    for row, positions in _DOCUMENTS:
        alone[row, positions] = _decoded(mixer, x[:, positions])[row]
    x = np.where(_IDS[..., None] < 0, np.nan, x)
    packed, gradients = _chained(mixer, x, _IDS, d_y, cuts=())
    if differ(packed, alone):
        yield "packed documents differ from each alone"

    chained, chained_gradients = _chained(mixer, x, _IDS, d_y, _CUTS)
    if differ(chained, packed):
        yield "calls chained through the state differ from one call"
    for (path, gradient), through_state in zip(
        jax.tree.leaves_with_path(gradients), jax.tree.leaves(chained_gradients), strict=True
    ):
        name = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
        if not (np.isfinite(gradient).all() and np.any(gradient)):
            yield f"{name} gets no finite gradient"
        elif differ(through_state, gradient):
            yield f"the gradient of {name} differs through the state"


def _learning_faults(mixer: Mixer, width: int) -> Iterator[str]:
    """A document is one of two symbols, then a query. Channel 0 must then tell which it was."""
    rng = np.random.default_rng(1)
    vectors = rng.normal(size=(3, width)).astype(np.float32)
    ids = np.broadcast_to(np.arange(_LENGTH, dtype=np.int32) // 2, _IDS.shape)
    moments = _ADAM.init(nnx.state(mixer, nnx.Param))
    for _ in range(_STEPS):
        tokens = np.where(np.arange(_LENGTH) % 2, 2, rng.integers(2, size=_IDS.shape))
        x, signs, d_y = (
            vectors[tokens],
            2 * tokens[:, ::2] - 1,
            np.zeros((*_IDS.shape, width), np.float32),
        )
        margins = np.asarray(_chained(mixer, x, ids, d_y, cuts=())[0])[:, 1::2, 0] * signs
        if margins.min() > 0.5:
            return
        d_y[:, 1::2, 0] = -signs * (margins < 1)  # Of the hinge loss.
        mixer, moments = _update(mixer, _chained(mixer, x, ids, d_y, cuts=())[1], moments)
    yield f"it does not learn to recall the previous token in {_STEPS} steps"


_ADAM = optax.adam(_RATE)


@jax.jit
def _update(mixer: Mixer, gradients: nnx.State, moments: Any) -> tuple[Mixer, Any]:
    graph, parameters, *rest = nnx.split(mixer, nnx.Param, ...)
    updates, moments = _ADAM.update(gradients, moments)
    return nnx.merge(graph, optax.apply_updates(parameters, updates), *rest), moments


def _perturbed(mixer: Mixer, rng: np.random.Generator) -> Mixer:
    """So that no parameter that starts at zero or one hides a fault."""
    graph, parameters, *rest = nnx.split(mixer, nnx.Param, ...)
    noisy = jax.tree.map(
        lambda x: np.asarray(x) + rng.normal(0, 0.2, x.shape).astype(x.dtype), parameters
    )
    return nnx.merge(graph, jax.device_put(noisy), *rest)


@jax.jit
def _ensemble(members: Mixer, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda mixer: mixer(x)[0])(members)


@jax.jit
def _decoded_step(mixer: Mixer, x: jax.Array, state: MixerState) -> tuple[jax.Array, MixerState]:
    return mixer(x, state)


def _decoded(mixer: Mixer, x: np.ndarray) -> np.ndarray:
    state, outputs = mixer.init_state(_ROWS, _LENGTH), []
    for token in np.split(x, x.shape[1], axis=1):
        y, state = _decoded_step(mixer, token, state)
        outputs.append(y)
    return np.concatenate(outputs, axis=1)


def _chained(
    mixer: Mixer, x: np.ndarray, ids: np.ndarray, d_y: np.ndarray, cuts: tuple[int, ...]
) -> tuple[jax.Array, nnx.State]:
    """The output and the parameters' gradients. Each piece is a call with all else as padding."""
    piece = np.searchsorted(cuts, np.arange(_LENGTH), side="right")
    return _both_passes(
        mixer, x, np.stack([np.where(piece == n, ids, -1) for n in range(len(_CUTS) + 1)]), d_y
    )


@jax.jit
def _both_passes(
    mixer: Mixer, x: jax.Array, ids_by_call: jax.Array, d_y: jax.Array
) -> tuple[jax.Array, nnx.State]:
    graph, parameters, *rest = nnx.split(mixer, nnx.Param, ...)

    def forward(parameters: nnx.State) -> jax.Array:
        own = nnx.merge(graph, parameters, *rest)
        state = own.init_state(_ROWS, _LENGTH)
        return jax.lax.scan(lambda state, ids: own(x, state, ids)[::-1], state, ids_by_call)[1].sum(
            0
        )

    y, pullback = jax.vjp(forward, parameters)
    return y, pullback(d_y)[0]
