"""Selective copy, recall with decoding, and the needle (Cooper et al., theorems 4.3 and 4.6)."""

import math
from collections.abc import Iterator

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.tagging import TaggingTask
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.signals import ONE, Signal, binary, join
from hybrid_jax.theory.steps.attention import MAX_LOOK_BACK, LookBack, Lookup
from hybrid_jax.theory.steps.mlp import Rectifiers
from hybrid_jax.theory.steps.registers import Register, Registers

MAX_DECODED_WORDS = 1024
_MISS_RATE = 0.005  # Half of what the theorem allows, so that a sample too stays above 0.99.
# Below 1/2, so that registers with different bits lie apart, and near it, to leave float32 room.
_SHIFT = 0.45
_LOUD = 16  # An answer drowns the token's own code, and so can share its channels.
_POSITION_UNIT = 2.0**-12  # A large channel would cost the others precision in a layer norm.


def selective_copy(task: tasks.SelectiveCopy) -> Iterator[Circuit]:
    offsets, window = np.array(task.offsets), max(task.offsets) + 1
    if offsets.max() > MAX_LOOK_BACK:
        raise ConfigError(f"Offset {offsets.max()} is past the limit of {MAX_LOOK_BACK}.")
    circuit = Circuit(
        "Mamba keeps the latest number n as (cos n, sin n). Rotary attention with a window of "
        f"{window} turns its query by that angle, and copies the binary code of the token n back.",
        task.vocab_size,
    )
    code = _token_code(circuit, task)
    turns = np.column_stack([np.cos(offsets), np.sin(offsets)])
    # SiLU passes a value exactly only from 1 up.
    offered = circuit.embed(np.pad(turns + 2, [(task.words, 0), (0, 0)]))
    is_number, kept = circuit.marks(task.words + np.arange(len(offsets))), circuit.fresh(2)
    circuit.steps += [
        Registers((Register(offered, kept, when=is_number),)),
        LookBack(code, _LOUD * code, window, turn=kept - 2),
    ]
    yield circuit


def decoding_window(task: tasks.DecodingRecall, miss_rate: float = _MISS_RATE) -> int:
    """The least window that lacks the word asked for with no more than this probability."""
    scattered = task.bits == "scattered"
    share = (1 - scattered * task.bit_share) / task.words
    slots = math.ceil(math.log(miss_rate) / math.log1p(-share))
    return slots + (0 if scattered else task.words.bit_length() - 1)


def decoding_recall(task: tasks.DecodingRecall) -> Iterator[Circuit]:
    if task.words > MAX_DECODED_WORDS:
        raise ConfigError(
            f"{task.words} words are past the limit of {MAX_DECODED_WORDS}: float32 cannot hold "
            "more of their bits in one register."
        )
    digits = task.words.bit_length() - 1
    # Two MLPs need far fewer units than one, but not every model has two in time.
    for early in dict.fromkeys([digits // 2, 0]):
        yield _decoding_recall(task, digits, early)


def needle(task: tasks.Needle) -> Iterator[Circuit]:
    circuit = Circuit(
        "Mamba sees the marker through its convolution, and keeps the next token's binary code.",
        task.vocab_size,
    )
    code, marker = _token_code(circuit, task), circuit.marks([task.words])
    signs = Register(join(code, -code), _LOUD * join(code, -code), when=marker, when_lag=1)
    circuit.steps.append(Registers((signs,)))
    yield circuit


def _token_code(circuit: Circuit, task: TaggingTask) -> Signal:
    """Its bits as ±1. The logits compare these channels with every token's code."""
    codes = 2 * binary(np.arange(task.answer_count), task.answer_count) - 1
    code = circuit.embed(codes)
    circuit.logits = code @ np.pad(codes, [(0, task.vocab_size - len(codes)), (0, 0)]).T
    return code


def _decoding_recall(task: tasks.DecodingRecall, digits: int, early: int) -> Circuit:
    window: int | None = max(map(decoding_window, (task, task.tested)))
    odds = f"Its window of {window} has that word with probability {1 - _MISS_RATE} or more."
    if task.bits == "scattered" and not task.per_token:
        window, odds = None, "It has no window, since one miss would lose the whole example."
    circuit = Circuit(
        "Mamba scales a register down at each bit and adds the bit, and MLPs read the word off. "
        "One attention layer pairs each token with the one before, and another finds the latest "
        f"pair that starts with the word. {odds}",
        task.vocab_size,
    )
    code = _token_code(circuit, task)
    register, position = circuit.fresh(1), circuit.fresh(1)
    word, previous = circuit.fresh(digits), circuit.fresh(len(code))
    # Only the two bits have the top bit of the code set, and the lowest tells them apart.
    is_bit, is_one = code[-1], code[-1] + code[0] - 1
    shift = Register(is_one, register, when=is_bit, gate=_SHIFT)
    circuit.steps.append(Registers((shift, Register(ONE, _POSITION_UNIT * position, gate=1))))
    if early:
        circuit.steps.append(_leading_digits(register, word[:early]))
    rest = (register - (word[:early] * _SHIFT ** np.arange(early)).sum()) * _SHIFT**-early
    circuit.steps += [
        LookBack(code, previous, 2, turn=join(math.cos(1), math.sin(1))),
        _leading_digits(rest, word[early:]),
        Lookup(
            code,
            _LOUD * code,
            window,
            queries=join(2 * word - 1, -1),
            keys=previous,
            position=position * (1 / _POSITION_UNIT),
        ),
    ]
    return circuit


def _leading_digits(number: Signal, into: Signal) -> Rectifiers:
    """Of `Σ bit[i] _SHIFT**i`. Numbers with other leading bits lie apart, as in Cantor's set."""
    count = len(into)
    # In increasing order, so the first digit is the highest.
    digits = binary(np.arange(2**count), 2**count)[:, ::-1]
    least = digits @ _SHIFT ** np.arange(count)
    most = least + _SHIFT**count / (1 - _SHIFT)
    return Rectifiers.thresholds(
        (number - most[:-1]) * (1 / (least[1:] - most[:-1])), into @ np.diff(digits, axis=0).T
    )
