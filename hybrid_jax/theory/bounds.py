"""The lower bounds: which models each theorem covers, and whether it binds."""

from collections.abc import Iterator
from typing import NamedTuple

from hybrid_jax import mixers
from hybrid_jax.model import ModelConfig
from hybrid_jax.theory import theorems
from hybrid_jax.theory.construction import abstract_model
from hybrid_jax.theory.demands import Demands
from hybrid_jax.theory.fitting import is_built_in
from hybrid_jax.theory.theorems import Theorem

AS_INPUTS_GROW, AS_TESTED = "as inputs grow", "at the tested sizes"
_IN_TC0 = mixers.AttentionConfig | mixers.MambaConfig | mixers.Mamba2Config | mixers.S4Config
_ENDLESS = 2**30


class Finding(NamedTuple):
    """A theorem that covers the model. Its scope is empty if the model is large enough for it."""

    theorem: Theorem
    text: str
    scope: str


def findings(demands: Demands, config: ModelConfig) -> Iterator[Finding]:
    """Those that bind at the tested sizes come first."""
    layers = config.layers
    if not all(map(is_built_in, layers)):
        return
    if demands.pair and (seen := reach(config)):
        needed = demands.pair.shared + 1
        text = (
            f"Two inputs share their last {needed - 1:,} tokens and need different labels, so the "
            f"windows must reach over {needed:,} tokens. These reach over {seen:,}."
        )
        yield Finding(theorems.WINDOWS, text, AS_TESTED * (seen < needed))
    if demands.memory and all(getattr(layer, "window", 1) for layer in layers):
        (needed, grows), held = demands.memory, 8 * abstract_model(config).state_bytes(_ENDLESS)
        text = f"The hardest test needs a state of {needed:,} bits. This model's has {held:,}."
        text += f" It must fail beyond difficulty {held:,}." * grows
        yield Finding(theorems.MEMORY, text, AS_TESTED if held < needed else AS_INPUTS_GROW * grows)
    if demands.counting:
        witness, one_token = demands.counting
        if all(map(_has_nonnegative_gates, layers)):
            yield Finding(theorems.STAR_FREE, witness, AS_INPUTS_GROW)
        elif one_token and all(map(has_nonnegative_eigenvalues, layers)):
            # Over a longer word, a product of such matrices can have a negative eigenvalue.
            yield Finding(theorems.NONNEGATIVE_EIGENVALUES, witness, AS_INPUTS_GROW)
    if demands.hardness and all(isinstance(layer, _IN_TC0) for layer in layers):
        yield Finding(theorems.THRESHOLD_CIRCUITS, demands.hardness, AS_INPUTS_GROW)


def reach(config: ModelConfig) -> int | None:
    """How many last tokens decide an output, or `None` if any token can."""
    tokens = 1
    for layer in config.layers:
        if not (isinstance(layer, mixers.AttentionConfig) and layer.window):
            return None
        tokens += layer.window - 1 + max(0, layer.conv_size - 1)
    return tokens


def has_nonnegative_eigenvalues(layer: mixers.MixerConfig) -> bool:
    """A product of two positive semidefinite factors has them, but not one of three."""
    if isinstance(layer, mixers.DeltaRuleConfig):
        return not layer.negative_eigenvalues and getattr(layer, "factors", 1) <= 2
    return _has_nonnegative_gates(layer)


def _has_nonnegative_gates(layer: mixers.MixerConfig) -> bool:
    if isinstance(layer, mixers.MambaConfig):
        return not layer.negative_eigenvalues
    return isinstance(layer, mixers.Mamba2Config)
