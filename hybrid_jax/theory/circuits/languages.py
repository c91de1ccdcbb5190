"""Flip-flop, counters and bounded Dyck (Sarrof, Veitsman and Hahn, theorems 1, 5 and 6)."""

from collections.abc import Iterator

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import counters
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.signals import binary, join, nearest_code
from hybrid_jax.theory.steps.mlp import Rectifiers
from hybrid_jax.theory.steps.registers import Register, Registers, counter

MAX_DYCK_DEPTH = 256


def flip_flop(task: tasks.FlipFlop) -> Iterator[Circuit]:
    for by_convolution in (True, False):
        how = "sees in its convolution" if by_convolution else "is told by a layer before it"
        circuit = Circuit(
            f"A Mamba register {how} that the latest instruction is a write, and keeps the bit.",
            task.vocab_size,
        )
        one, is_bit, write, read = (
            circuit.marks([*map(task.symbols.index, x)]) for x in ("1", "01", "w", "r")
        )
        kept, was_read = circuit.fresh(1), circuit.fresh(1)
        if by_convolution:
            store = Register(one, kept, when=write, when_lag=1)
            circuit.steps.append(Registers((store, Register(read, was_read, value_lag=1))))
        else:
            was_write = circuit.fresh(1)
            latest = Register(join(write, read), join(was_write, was_read), when=1 - is_bit)
            store = Register(one, kept, when=was_write)
            circuit.steps += [Registers((latest,)), Registers((store,))]
        after_read = 4 * read - 2 + join(0.5 - kept, kept - 0.5)
        after_bit = 4 * is_bit - 2 + join(0.5 - was_read, was_read - 0.5)
        circuit.logits = join(after_read, 0, after_bit)
        yield circuit


def shuffle(task: counters.Shuffle) -> Iterator[Circuit]:
    circuit = Circuit("Mamba, with a gate of 1, counts each kind's open brackets.", task.vocab_size)
    brackets, depths = circuit.embed(np.eye(2 * task.kinds)), circuit.fresh(task.kinds)
    opens, closes = brackets[: task.kinds], brackets[task.kinds :]
    circuit.steps.append(Registers((counter(opens, closes, depths),)))
    circuit.logits = nearest_code(depths, binary(np.arange(task.label_count), task.label_count))
    yield circuit


def prefix_expression(task: counters.PrefixExpression) -> Iterator[Circuit]:
    circuit = Circuit("Mamba, with a gate of 1, counts the missing operands.", task.vocab_size)
    arity, change = circuit.embed([0, *range(task.arity + 1)]), circuit.fresh(1)
    circuit.steps.append(Registers((counter(arity - 1, 1 - arity, change),)))
    circuit.logits = nearest_code(change + 1, np.array([[0], [1]]))
    yield circuit


def equal_runs(task: counters.EqualRuns) -> Iterator[Circuit]:
    circuit = Circuit(
        "Mamba, with a gate of 1, counts how far each later letter lags the first.", task.vocab_size
    )
    letters, lags = circuit.embed(np.eye(task.letters)), circuit.fresh(task.letters - 1)
    count = Register(letters, join(lags.sum(), -lags), gate=1)
    circuit.steps.append(Registers((count,)))
    # The scores rise with each letter that has caught up, and fall from the first that has not.
    earlier = np.tri(task.letters, task.letters - 1, -1).T
    circuit.logits = join(2 * letters[0] - 1, (1 - 2 * lags) @ earlier)
    yield circuit


def bounded_dyck(task: tasks.BoundedDyck) -> Iterator[Circuit]:
    if task.depth > MAX_DYCK_DEPTH:
        raise ConfigError(f"Depth {task.depth} is past the limit of {MAX_DYCK_DEPTH}.")
    circuit = Circuit(
        "One Mamba layer counts the depth. A second has a register for each depth, with the binary "
        "code of the bracket last opened there, and an MLP picks the present depth's.",
        task.vocab_size,
    )
    codes, levels = binary(np.arange(task.kinds), task.kinds), np.arange(task.depth)
    kind, opens = circuit.embed(codes), circuit.marks(np.arange(task.kinds))
    depth, deeper, top = circuit.fresh(1), circuit.fresh(task.depth), circuit.fresh(len(kind))
    here = deeper - join(deeper[1:], 0)
    stack = [circuit.fresh(len(kind)) for _ in levels]
    pushes = (Register(kind, x, when=opens + here[n] - 1) for n, x in enumerate(stack))
    showing = (x + here[n] - 1 for n, x in enumerate(stack))
    circuit.steps += [
        Registers((counter(opens, 1 - opens, depth),)),
        Rectifiers.thresholds(depth - levels, deeper),
        Registers(tuple(pushes)),
        Rectifiers(join(*showing), join(*[top] * task.depth)),
    ]
    labels = [
        [0, 0, *codes[0]],
        *([1, is_full, *code] for is_full in (0, 1) for code in codes),
    ]
    circuit.logits = nearest_code(join(deeper[0], deeper[-1], top), np.array(labels))
    yield circuit
