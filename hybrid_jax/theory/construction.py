"""A `HybridLM` with the weights of a circuit."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from flax import nnx, traverse_util
from numpy.typing import ArrayLike

from hybrid_jax.model import HybridLM, ModelConfig
from hybrid_jax.tasks import NO_LABEL, Task
from hybrid_jax.theory.fitting import Fit, is_centred
from hybrid_jax.theory.steps.base import Sublayer

# The stream's constant channel is this large. It alone decides every norm's divisor, so that the
# norms act as the identity on the other channels.
_CONSTANT = 2.0**30
_CONFIDENCE = 64.0  # The logits' scale. It leaves gradients too small for even Adam to follow.
_SHORT_PIECE, _LONG_PIECE = 64, 1024

_extend = jax.jit(HybridLM.extend)


@dataclasses.dataclass(frozen=True)
class Construction:
    """A model whose weights were written down, not trained.

    Attributes:
      model: an ordinary `HybridLM`, in float32.
      summary: how it works.
    """

    model: HybridLM
    summary: str

    @classmethod
    def of(cls, fit: Fit) -> "Construction":
        graph = nnx.graphdef(abstract_model(fit.config))
        return cls(nnx.merge(graph, jax.device_put(parameters(fit))), fit.circuit.summary)

    def predict(self, tokens: ArrayLike) -> np.ndarray:
        """The model's label at each position of `[B,T]`. Any length reuses one of two programs."""
        tokens = np.asarray(tokens)
        size = self.model.config.vocab_size
        if tokens.ndim != 2 or not tokens.size or tokens.min() < 0 or tokens.max() >= size:
            raise ValueError(f"tokens must be a non-empty [B,T] array of ids below {size}.")
        length = tokens.shape[1]
        piece = _SHORT_PIECE if length < _LONG_PIECE else _LONG_PIECE
        padded = np.pad(tokens, [(0, 0), (0, -length % piece)])
        state, labels = self.model.init_state(*padded.shape), []
        for part in np.split(padded, padded.shape[1] // piece, axis=1):
            logits, state = _extend(self.model, part, state)
            labels.append(np.argmax(np.asarray(logits), axis=-1))
        return np.hstack(labels)[:, :length]

    def accuracy(self, task: Task, difficulty: int, examples: int = 32, seed: int = 0) -> float:
        """On fresh test examples, scored as a sweep does."""
        rng = np.random.default_rng(seed)
        tokens, labels, _ = task.tested.sample(rng, examples, difficulty, training=False)
        scored = (labels != NO_LABEL).sum(axis=1)
        right = (self.predict(tokens) == labels).sum(axis=1)[scored > 0] / scored[scored > 0]
        return float(np.mean(right if task.per_token else right == 1))


def parameters(fit: Fit) -> dict[str, Any]:
    """As `nnx.to_pure_dict` gives them. A sublayer without a step stays zero, and so silent."""
    circuit, config = fit.circuit, fit.config
    shapes = nnx.to_pure_dict(nnx.state(abstract_model(config)))
    tree = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    constant = np.zeros(config.width)
    constant[0] = _CONSTANT
    if is_centred(config):
        constant[-2] = -_CONSTANT
    divisor = math.sqrt(np.mean(constant**2))
    undone = np.where(constant, divisor / _CONSTANT, divisor)

    embedding = tree["embedding"]["embedding"]
    embedding[:, : circuit.channels] = circuit.embedding()
    embedding += constant / (len(config.token_factors[0]) if config.token_factors else 1)
    for step, slot in zip(circuit.steps, fit.slots, strict=True):
        block, name = tree["blocks"][slot.block], "mlp" if slot.is_mlp else "mixer"
        block[f"{name}_norm"]["scale"][:] = undone
        weights = traverse_util.flatten_dict(block[name])
        named = {".".join(map(str, path)): array for path, array in weights.items()}
        step.fill(dataclasses.replace(slot.host(config, fit.length), weights=named))

    if config.tie_embeddings:
        read = sorted(circuit.logits.channels)
        tree["norm"]["scale"][read] = _CONFIDENCE * undone[read]
    else:
        tree["norm"]["scale"][:] = undone
        head = Sublayer(None, config.width, fit.length, is_centred(config))
        tree["head"]["kernel"][:] = head.reading(_CONFIDENCE * circuit.logits)
    return tree


@functools.lru_cache(maxsize=4)
def abstract_model(config: ModelConfig) -> HybridLM:
    return nnx.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0)))
