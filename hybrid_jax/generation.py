"""Prefill, and a compiled decoding loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hybrid_jax.lengths import bucket
from hybrid_jax.model import HybridLM, ModelState

_MIN_TEMPERATURE = 1e-30  # Below this, a temperature or its inverse nears the range of float32.
_UNSET = -1


class Tool(NamedTuple):
    """A function that the model may call.

    Attributes:
      call: the token by which it does so.
      run: maps a row so far, with its prompt and that token, to the tokens that must follow.
    """

    call: int
    run: Callable[[list[int]], Sequence[int]]


class _Rules(NamedTuple):
    steps: int
    temperature: float
    stop_tokens: np.ndarray
    call: int
    key: PRNGKeyArray


class _Progress(NamedTuple):
    step: Int[Array, ""]
    written: Int[Array, "B room"]  # Past `step`, what a tool has dictated.
    lengths: Int[Array, " B"]
    stopped: Bool[Array, " B"]
    calling: Bool[Array, " B"]
    broken: Bool[Array, " B"]
    features: Float[Array, "B width"]
    state: ModelState


@dataclasses.dataclass(frozen=True)
class _Decoder:
    graph: nnx.GraphDef
    greedy: bool
    top_k: int | None

    def choose(self, logits: Float[Array, "B outputs"], rules: _Rules, step: Array) -> Array:
        if self.greedy:
            return logits.argmax(-1)
        key = jax.random.fold_in(rules.key, step)
        # With the maximum at zero, division by a small temperature cannot overflow to infinity.
        logits -= logits.max(-1, keepdims=True)
        if self.top_k is None:
            return jax.random.categorical(key, logits / rules.temperature)
        best, tokens = jax.lax.top_k(logits, min(self.top_k, logits.shape[-1]))
        return tokens[jnp.arange(len(best)), jax.random.categorical(key, best / rules.temperature)]


def generate(
    model: HybridLM,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    stop_tokens: Iterable[int] = (),
    key: PRNGKeyArray | None = None,
    tool: Tool | None = None,
) -> list[list[int]]:
    """Continues each prompt, and returns the new tokens.

    Args:
      model: one whose outputs are tokens.
      prompts: of any lengths. Each row's greedy result is what it would be alone.
      max_new_tokens: the most for a row, a tool's replies included.
      temperature: 0 takes the likeliest token.
      top_k: sample among only this many of the likeliest.
      stop_tokens: a row ends with the first of these that the model writes.
      key: from `jax.random.key`; needed when `temperature` is above 0.
      tool: run whenever the model calls it.
    """
    vocab_size = model.config.vocab_size
    rows = [_tokens(row, f"Prompt {n}", vocab_size) for n, row in enumerate(prompts)]
    stops = _tokens(list(stop_tokens), "stop_tokens", vocab_size)
    _check(model, rows, max_new_tokens, temperature, top_k, key)
    if not rows or not max_new_tokens:
        return [[] for _ in rows]

    lengths = np.array([len(row) for row in rows], np.int32)
    width, room = bucket(int(lengths.max())), bucket(max_new_tokens)
    tokens = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
    graph, parameters = nnx.split(model)
    progress = _prefill(graph, parameters, tokens, lengths, bool(lengths.min() < width), room)
    decoder = _Decoder(graph, temperature < _MIN_TEMPERATURE, top_k)
    key = jax.random.key(0) if key is None else key
    rules = _Rules(max_new_tokens, float(temperature), stops, tool.call if tool else _UNSET, key)

    while True:
        progress = _decode(decoder, parameters, progress, rules)
        step, written, counts, _, calling, broken = jax.device_get(progress[:6])
        if broken.any():
            raise FloatingPointError(
                f"The logits for prompt {broken.argmax()} are NaN at new token {step}. Either the "
                "weights are, or the row is longer than an attention layer's max_positions."
            )
        if tool is None or not calling.any() or step == max_new_tokens:
            return [row[:count].tolist() for row, count in zip(written, counts, strict=True)]
        written = written.copy()
        for index in np.flatnonzero(calling):
            reply = tool.run([*rows[index].tolist(), *written[index, :step].tolist()])
            kept = _tokens(reply, "The tool's reply", vocab_size)[: max_new_tokens - step]
            written[index, step : step + len(kept)] = kept
        progress = progress._replace(written=written, calling=np.zeros_like(calling))


def _tokens(values: Any, title: str, vocab_size: int) -> np.ndarray:
    tokens = np.asarray(values)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ValueError(f"{title} must be a sequence of token ids; got {values!r:.60}.")
    for token in tokens[(tokens < 0) | (tokens >= vocab_size)]:
        raise ValueError(f"{title} has token {token}, outside vocab_size={vocab_size}.")
    return tokens.astype(np.int32)


def _check(
    model: HybridLM,
    rows: list[np.ndarray],
    steps: int,
    temperature: float,
    top_k: int | None,
    key: PRNGKeyArray | None,
) -> None:
    config = model.config
    if (config.output_size or 0) > config.vocab_size:
        raise ValueError(
            f"The model's {config.output_size} outputs are not among its {config.vocab_size} "
            "tokens, so they cannot be fed back."
        )
    for index in (index for index, row in enumerate(rows) if not len(row)):
        raise ValueError(f"Prompt {index} is empty. Give it a start token.")
    if steps < 0:
        raise ValueError(f"max_new_tokens must be at least 0; got {steps}.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0; got {temperature}.")
    if top_k is not None and (top_k < 1 or not temperature):
        raise ValueError(f"top_k={top_k} must be at least 1, and needs a temperature above 0.")
    if temperature and key is None:
        raise ValueError("Sampling needs a key, such as key=jax.random.key(0).")


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def _prefill(
    graph: nnx.GraphDef, parameters: Any, tokens: Array, lengths: Array, padded: bool, room: int
) -> _Progress:
    model, (batch, width) = nnx.merge(graph, parameters), tokens.shape
    ids = jnp.where(jnp.arange(width)[None] < lengths[:, None], 0, -1) if padded else None
    features, states = model.features(tokens, None, ids)
    state = tuple(
        state._replace(memory=block.mixer.with_room(state.memory, width + room))
        for block, state in zip(model.blocks, states, strict=True)
    )
    written, no = jnp.full((batch, room), _UNSET, jnp.int32), jnp.zeros(batch, bool)
    last = features[jnp.arange(batch), lengths - 1]
    return _Progress(jnp.int32(0), written, jnp.zeros_like(lengths), no, no, no, last, state)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _decode(decoder: _Decoder, parameters: Any, progress: _Progress, rules: _Rules) -> _Progress:
    """Until every row has stopped, or one needs the host."""

    def goes_on(now: _Progress) -> Array:
        return (now.step < rules.steps) & ~now.stopped.all() & ~(now.calling | now.broken).any()

    def advance(now: _Progress) -> _Progress:
        model = nnx.merge(decoder.graph, parameters)
        logits, dictated = model.logits(now.features), now.written[:, now.step]
        chosen = decoder.choose(logits, rules, now.step).astype(jnp.int32)
        token = jnp.where(dictated == _UNSET, chosen, dictated)
        free = (dictated == _UNSET) & ~now.stopped
        stops = free & (token[:, None] == rules.stop_tokens[None]).any(axis=1)
        features, state = model.features(token[:, None], now.state)
        return _Progress(
            step=now.step + 1,
            written=now.written.at[:, now.step].set(token),
            lengths=now.lengths + ~now.stopped,
            stopped=now.stopped | stops,
            calling=free & ~stops & (token == rules.call),
            broken=free & jnp.isnan(logits).any(axis=1),
            features=features[:, 0],
            state=state,
        )

    return jax.lax.while_loop(goes_on, advance, progress)
