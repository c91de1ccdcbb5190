"""Both passes of each kernel in float64 on the CPU. They share no code with the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hybrid_jax.checks import accuracy
from hybrid_jax.checks.cases import AttentionCase, Case

_TOKENS_PER_SAVED_STATE = 32

Results = dict[str, np.ndarray]


def expected(case: Case) -> Results:
    """The results that `case.checked` picks."""
    arrays = case.checked(case.arrays())
    d_o, ids = arrays.pop("d_o"), case.segment_ids()
    batch, length = d_o.shape[:2]
    ids = np.zeros((batch, length), np.int32) if ids is None else ids[-batch:]
    if isinstance(case, AttentionCase):
        return _in_float64(_attention, arrays, (d_o,), ids, case.window or length)
    state = case.checked({"state": np.zeros(case.shape("state"), d_o.dtype)})["state"]
    arrays["initial_state"] = state
    return recurrence(case.op, arrays, (d_o, state), segment_ids=ids, **case.options)


def recurrence(
    op: str,
    arrays: dict[str, Any],
    cotangents: tuple[Any, Any],
    *,
    segment_ids: Any = None,
    **options: Any,
) -> Results:
    """`o`, `state` and each gradient, for an op's array arguments by name."""
    ids = np.zeros(cotangents[0].shape[:2]) if segment_ids is None else segment_ids
    static = op, tuple(options.items())
    return _in_float64(_recurrence, arrays, cotangents, np.asarray(ids, np.int32), static)


def _in_float64(
    function: Callable, arrays: Any, cotangents: Any, ids: Any, options: Any
) -> Results:
    arrays, cotangents = jax.tree.map(accuracy.widened, (arrays, cotangents))
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, _both_passes(function, arrays, cotangents, ids, options))


@functools.partial(jax.jit, static_argnames=("function", "options"))
def _both_passes(function: Callable, arrays: Any, cotangents: Any, ids: Any, options: Any) -> Any:
    outputs, pullback = jax.vjp(lambda arrays: function(options, ids, **arrays), arrays)
    gradients = {f"d_{name}": x for name, x in pullback(cotangents)[0].items()}
    return dict(zip(("o", "state"), outputs, strict=False)) | gradients


def _attention(window: int, ids: Array, q: Array, k: Array, v: Array) -> tuple[Array]:
    time = jnp.arange(q.shape[1])
    age = (time[:, None] - time[None])[None]
    visible = (age >= 0) & (age < window) & (ids[:, :, None] == ids[:, None])
    scores = jnp.einsum("bthk,bshk->bhts", q, k) / q.shape[-1] ** 0.5
    return (jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(scores, where=visible[:, None]), v),)


def _recurrence(static: Any, ids: Array, initial_state: Array, **tokens: Array) -> Any:
    op, options = static
    rates = {"A": tokens.pop("A")} if "dt" in tokens else {}
    advance = functools.partial(_STEPS[op], **rates, **dict(options))
    return jax.vmap(functools.partial(_row, advance))(ids, initial_state, tokens)


def _row(advance: Callable, ids: Array, initial_state: Array, tokens: Any) -> tuple[Array, Array]:
    def step(carry: tuple[Array, Array], given: Any) -> Any:
        (before, last_id), (segment, token) = carry, given
        state, o = advance(jnp.where((last_id >= 0) & (segment != last_id), 0.0, before), **token)
        real = segment >= 0
        carry = jnp.where(real, state, before), jnp.where(real, segment, last_id)
        return carry, jnp.where(real, o, 0.0)

    # Two loops, so that the backward pass does not keep a state for every token.
    size = np.gcd(len(ids), _TOKENS_PER_SAVED_STATE)
    pieces = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (ids, tokens))
    piece = jax.checkpoint(functools.partial(jax.lax.scan, step))
    (state, _), o = jax.lax.scan(piece, (initial_state, jnp.int32(-1)), pieces)
    return jax.lax.collapse(o, 0, 2), state


def _for_each_head(shared: Array, heads: int) -> Array:
    groups = shared.shape[-2]
    return shared[..., np.arange(heads) // (heads // groups), :]


def _read(state: Array, q: Array, scale: float | None) -> Array:
    return (q.shape[-1] ** -0.5 if scale is None else scale) * jnp.einsum("hk,hkv->hv", q, state)


def _delta_rule(
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> tuple[Array, Array]:
    q, k = (_for_each_head(x, len(state)) for x in (q, k))
    if normalize_qk:
        q, k = (x / jnp.sqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-6) for x in (q, k))
    state = jnp.exp(g).reshape(len(state), -1, 1) * state
    factors = [(k, v, beta)] if k.ndim == 2 else zip(k, v, beta, strict=True)
    for key, value, strength in factors:
        error = value - jnp.einsum("hk,hkv->hv", key, state)
        state = state + jnp.einsum("h,hk,hv->hkv", strength, key, error)
    return state, _read(state, q, scale)


def _dplr(
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    g: Array,
    scale: float | None = None,
) -> tuple[Array, Array]:
    transition = jax.vmap(jnp.diag)(jnp.exp(g)) + jnp.einsum("hi,hj->hij", b, a)
    state = transition @ state + jnp.einsum("hk,hv->hkv", k, v)
    return state, _read(state, q, scale)


def _ssd(state: Array, x: Array, dt: Array, A: Array, B: Array, C: Array) -> tuple[Array, Array]:
    B, C = (_for_each_head(shared, len(state)) for shared in (B, C))
    state = jnp.exp(dt * A)[:, None, None] * state + jnp.einsum("h,hp,hn->hpn", dt, x, B)
    return state, jnp.einsum("hpn,hn->hp", state, C)


def _selective(state: Array, x: Array, dt: Array, A: Array, B: Array, C: Array) -> Any:
    state = jnp.exp(dt[:, None] * A) * state + jnp.outer(dt * x, B)
    return state, state @ C


_STEPS: dict[str, Callable[..., Any]] = {
    "gated_delta_rule": _delta_rule,
    "delta_product": _delta_rule,
    "dplr": _dplr,
    "ssd": _ssd,
    "selective_scan": _selective,
    "diagonal_scan": lambda state, a, b: (a * state + b,) * 2,
    "matrix_scan": lambda state, A, b: (jnp.einsum("...ij,...j->...i", A, state) + b,) * 2,
}
