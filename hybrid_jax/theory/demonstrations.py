"""Two lower bounds, shown on a model with any weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hybrid_jax import tasks
from hybrid_jax.mixers.recurrence import RecurrentMemory
from hybrid_jax.model import HybridLM, ModelState
from hybrid_jax.options import ConfigError
from hybrid_jax.theory import bounds, catalogue
from hybrid_jax.theory.demands import demands

_MAX_RUN = 2**22


class Confusion(NamedTuple):
    """Two inputs that need different labels at their end, where a model's logits are the same.

    Attributes:
      tokens: `[2,T]`.
      labels: `[2]`.
      logits: `[2,classes]`.
    """

    tokens: np.ndarray
    labels: np.ndarray
    logits: np.ndarray


class Settling(NamedTuple):
    """A model on a run of one token.

    Attributes:
      changes: for each token, the most that any number of the recurrent states moved.
      labels: the model's label at each token.
    """

    changes: np.ndarray
    labels: np.ndarray

    @property
    def settled_after(self) -> int | None:
        """The tokens after which the states stay the same to the last bit, if they come to."""
        last = int(np.flatnonzero(self.changes).max(initial=-1))
        return last + 1 if last + 1 < len(self.changes) else None


def confuse_windows(model: HybridLM, task: tasks.Task | str) -> Confusion:
    """Runs a stack of windowed attention on two inputs that differ only beyond its reach."""
    task = catalogue.as_task(task)
    pair, seen = demands(task).pair, bounds.reach(model.config)
    if seen is None:
        raise ConfigError(f"Every layer must be attention with a window; got {model.config.label}.")
    if pair is None:
        raise ConfigError(f"No such pair of inputs is known for {task.name}.")
    if seen > pair.shared:
        raise ConfigError(
            f"The windows reach over {seen} tokens, and the two inputs of {task.name} share only "
            f"{pair.shared}. Test at a greater difficulty."
        )
    _check_token(model, task.vocab_size - 1)
    logits = jax.jit(HybridLM.__call__)(model, pair.tokens)
    return Confusion(pair.tokens, pair.labels, np.asarray(logits[:, -1]))


def run_of_ones(model: HybridLM, length: int = 2**15, token: int = 1) -> Settling:
    """Feeds one token over and over. With nonnegative gates the states stop, and parity with them.

    A gate g takes about 17 / (1 - g) tokens to come to rest in float32.
    """
    if not 0 < length <= _MAX_RUN:
        raise ConfigError(f"length must be from 1 to the limit of {_MAX_RUN}; got {length}.")
    _check_token(model, token)
    start = model.init_state(1, 1)
    if not all(isinstance(state.memory, RecurrentMemory) for state in start):
        raise ConfigError(f"Every layer must be a recurrence; got {model.config.label}.")

    @jax.jit
    def run(model: HybridLM) -> tuple[Array, Array]:
        def step(before: ModelState, _: None) -> tuple[ModelState, tuple[Array, Array]]:
            logits, after = model.extend(jnp.full((1, 1), token), before)
            pairs = zip(before, after, strict=True)
            moved = [jnp.abs(new.memory.state - old.memory.state).max() for old, new in pairs]
            return after, (jnp.stack(moved).max(), logits.argmax())

        return jax.lax.scan(step, start, length=length)[1]

    return Settling(*map(np.asarray, run(model)))


def _check_token(model: HybridLM, token: int) -> None:
    if not 0 <= token < model.config.vocab_size:
        raise ConfigError(f"Token {token} is outside vocab_size={model.config.vocab_size}.")
