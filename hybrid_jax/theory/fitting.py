"""Places a circuit's steps in a model's sublayers, and says what the model lacks."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybrid_jax import mixers
from hybrid_jax.block import BlockConfig
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import field_types
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.steps.base import Changes, Step, Sublayer
from hybrid_jax.theory.steps.mlp import Rectifiers

_COUNTS = ("heads", "head_size", "key_size", "value_size", "state_size", "expansion", "factors")
_SMALLEST: Changes = dict.fromkeys(_COUNTS, 1) | {"window": 1, "positions": "none", "conv_size": 0}


class Slot(NamedTuple):
    block: int
    is_mlp: bool

    def host(self, config: ModelConfig, length: int) -> Sublayer:
        options = (config.blocks if self.is_mlp else config.layers)[self.block]
        return Sublayer(options, config.width, length, is_centred(config))


class Fit(NamedTuple):
    """A circuit in a model.

    Attributes:
      circuit: what the model is to compute.
      config: the model, after the changes.
      changes: by dotted path, the options that the model needed. Empty if it fits as it is.
      slots: one for each step.
      length: of the longest input.
    """

    circuit: Circuit
    config: ModelConfig
    changes: Changes
    slots: tuple[Slot, ...]
    length: int

    @property
    def lacking(self) -> str:
        return ", ".join(f"{path}={value}" for path, value in self.changes.items())


def fit(circuit: Circuit, config: ModelConfig, length: int) -> Fit | None:
    """`None` unless the model has the right kinds of layer, in the right order."""
    if not all(map(is_built_in, config.layers)):
        return None  # Nothing says that zero weights silence another mixer.
    changes = dict(_stack_needs(circuit, config))
    config = _changed(config, changes)
    placed = _place(circuit, config, length, True) or _place(circuit, config, length, False)
    if placed is None:
        return None
    slots, needs = placed
    config = dataclasses.replace(
        _changed(config, needs),
        vocab_size=circuit.vocab_size,
        output_size=len(circuit.logits),
        token_factors=circuit.token_factors,
        dtype="float32",
    )
    return Fit(circuit, config, changes | needs, slots, length)


def least_fit(circuit: Circuit, length: int, layers: Sequence[str] = ()) -> Fit | None:
    """In the smallest model of the mixers named; by default, of those that its steps prefer."""
    layers = layers or [step.home for step in circuit.steps if not isinstance(step, Rectifiers)]
    block = BlockConfig(mlp="none", mlp_activation="relu", mlp_expansion=1)
    bare = ModelConfig(width=1, layers=tuple(map(_smallest, layers or ["mamba"])), block=block)
    grown = fit(circuit, bare, length)
    return grown and grown._replace(changes={})


def is_built_in(task_or_mixer: object) -> bool:
    """A user's class may do anything, whatever its base, so nothing is claimed of it."""
    return type(task_or_mixer).__module__.startswith("hybrid_jax.")


def is_centred(config: ModelConfig) -> bool:
    return "layer" in (config.final_norm, *(block.norm for block in config.blocks))


def _smallest(name: str) -> mixers.MixerConfig:
    mixer = mixers.MixerConfig.named(name)
    options = {key: x for key, x in _SMALLEST.items() if key in field_types(type(mixer))}
    if isinstance(mixer, mixers.DeltaRuleConfig):
        options["activation"] = False
    if isinstance(mixer, mixers.RNNSSMConfig):
        options["activation"] = "step"
    return dataclasses.replace(mixer, **options)


def _stack_needs(circuit: Circuit, config: ModelConfig) -> Iterator[tuple[str, object]]:
    # A layer norm needs a channel that balances the constant, and one that shows the mean.
    width = circuit.channels + 2 * is_centred(config)
    if config.width < width:
        heads = math.lcm(*(getattr(mixer, "heads", 1) or 1 for mixer in config.layers))
        yield "width", width + -width % heads
    if config.tie_embeddings and not circuit.can_be_tied:
        yield "tie_embeddings", False
    for index, block in enumerate(config.blocks):
        if block.norm_placement == "after_residual":
            yield f"block.{index}.norm_placement", "before"


def _place(
    circuit: Circuit, config: ModelConfig, length: int, as_it_is: bool
) -> tuple[tuple[Slot, ...], Changes] | None:
    """Each step takes the first sublayer that will do."""
    free = (Slot(index, is_mlp) for index in range(len(config.layers)) for is_mlp in (False, True))
    placed: dict[Slot, Step] = {}
    changes = Changes()
    for step in circuit.steps:
        for slot in free:
            needs = _needs(step, slot, config, length, placed.get(Slot(slot.block, False)))
            if needs is not None and not (needs and as_it_is):
                placed[slot], changes = step, changes | needs
                break
        else:
            return None
    return tuple(placed), changes


def _needs(
    step: Step, slot: Slot, config: ModelConfig, length: int, in_mixer: Step | None
) -> Changes | None:
    if slot.is_mlp != isinstance(step, Rectifiers):
        return None
    if (own := step.needs(slot.host(config, length))) is None:
        return None
    block, prefix = config.blocks[slot.block], f"block.{slot.block}"
    root = prefix if slot.is_mlp else f"layers.{slot.block}"
    needs = {f"{root}.{name}": value for name, value in own.items()}
    if block.norm_placement != "before":
        needs[f"{prefix}.norm_placement"] = "before"
    beside = in_mixer and block.parallel_residual and in_mixer.written.channels
    if beside and isinstance(step, Rectifiers) and beside & step.units.channels:
        needs[f"{prefix}.parallel_residual"] = False
    return needs


def _changed(config: ModelConfig, changes: Changes) -> ModelConfig:
    if any(path.startswith("block.") for path in changes):
        config = dataclasses.replace(config, block=config.blocks)
    return functools.reduce(lambda done, change: done.override(*change), changes.items(), config)
