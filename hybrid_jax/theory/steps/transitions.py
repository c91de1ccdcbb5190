"""Layers that run any automaton: by a matrix for each symbol, or by threshold units."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from hybrid_jax import mixers
from hybrid_jax.theory.signals import ONE, Signal, join
from hybrid_jax.theory.steps import base
from hybrid_jax.theory.steps.base import GAIN, Changes, Step, Sublayer


class Run(NamedTuple):
    """An automaton from state 0. `into` has a direction for each state."""

    table: np.ndarray
    into: Signal

    @property
    def from_start(self) -> Signal:
        """A recurrence starts at zero, so it writes each direction less the first."""
        return self.into - self.into[0]


@dataclasses.dataclass(frozen=True)
class _Automata(Step):
    """Several side by side, on the same one-hot `symbols`."""

    symbols: Signal
    runs: tuple[Run, ...]

    @property
    def written(self) -> Signal:
        return join(*(run.into for run in self.runs))


class Matrices(_Automata):
    """IDS4, with each symbol's 0/1 matrix. The state is the one-hot state less the start's."""

    home = "ids4"

    def needs(self, host: Sublayer) -> Changes | None:
        if not isinstance(mixer := host.config, mixers.IDS4Config):
            return None
        size = max(mixer.state_size, *(len(run.table) for run in self.runs))
        heads = self._places(size)[-1][0] + 1
        return base.at_least(state_size=(mixer.state_size, size), heads=(mixer.heads, heads))

    def fill(self, host: Sublayer) -> None:
        heads, size, width = host.config.heads, host.config.state_size, host.width
        transition = host.view("transition.kernel", width, heads, size, size)
        # The bound scales a column of 2 to exactly 1, whatever the rounding before it.
        strength = 2 if host.config.bounded else 1
        for (head, own), run in zip(self._places(size), self.runs, strict=True):
            matrices = np.eye(len(run.table))[run.table].transpose(1, 2, 0)  # Symbol, to, from.
            flat = host.reading(self.symbols) @ matrices.reshape(len(matrices), -1)
            transition[:, head, own, own] = strength * flat.reshape(width, *matrices.shape[1:])
            first_moves = self.symbols @ (matrices[..., 0] - np.eye(1, len(run.table)))
            host.view("input.kernel", width, heads, size)[:, head, own] = host.reading(first_moves)
            host.view("output.kernel", heads, size, width)[head, own] = host.writing(run.into)
        host.skip_convolution()

    def _places(self, size: int) -> list[tuple[int, slice]]:
        """Each automaton's head, and its block there."""
        places, head, start = [], 0, 0
        for states in (len(run.table) for run in self.runs):
            if start + states > size:
                head, start = head + 1, 0
            places.append((head, slice(start, start := start + states)))
        return places


class _Units(NamedTuple):
    """A unit fires on one of its `symbols` if the state before is one of its `sources`."""

    targets: np.ndarray
    sources: np.ndarray
    symbols: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> "_Units":
        """Minsky's, with one unit for symbols that act alike. State 0 is when none fires."""
        found: dict[tuple[int, bytes], np.ndarray] = {}
        for symbol, column in enumerate(table.T):
            for target in set(column.tolist()) - {0}:
                key = target, (column == target).tobytes()
                found.setdefault(key, np.zeros(table.shape[1]))[symbol] = 1
        sources = [np.frombuffer(sources, bool) for _, sources in found]
        return cls(
            np.array([target for target, _ in found], int),
            np.array(sources, np.float32).reshape(-1, len(table)),
            np.array([*found.values()]).reshape(-1, table.shape[1]),
        )


class Thresholds(_Automata):
    """Units of ±1, after one that is always on: the mean of it and another is 0 at the start."""

    home = "rnn_ssm"

    @property
    def size(self) -> int:
        return 1 + sum(len(_Units.of(run.table).targets) for run in self.runs)

    def needs(self, host: Sublayer) -> Changes | None:
        mixer = host.config
        if not isinstance(mixer, mixers.RNNSSMConfig | mixers.ElmanConfig | mixers.LSTMConfig):
            return None
        changes = base.at_least(state_size=(mixer.state_size or host.width, self.size))
        rectified = isinstance(mixer, mixers.ElmanConfig) and mixer.activation == "relu"
        return changes | ({"activation": "tanh"} if rectified else {})

    def fill(self, host: Sublayer) -> None:
        drives, blocks, writes = [ONE], [], []
        for run in self.runs:
            targets, sources, symbols = _Units.of(run.table)
            drives.append(self.symbols @ symbols.T + sources[:, 0] - 1.5)
            blocks.append((sources[:, targets] - sources[:, :1]).T)
            writes.append(run.from_start[targets])
        feedback = np.pad(linalg.block_diag(*blocks), [(0, 0), (1, 0)])
        drive, recurrent, amplitude = self._cell(host)
        base.put(drive, host.reading(GAIN * join(*drives)))
        for array, by_unit in (
            (recurrent, np.float32(GAIN) * feedback),
            (host.weights["output.kernel"], host.writing(join(*writes))),
        ):
            base.put(array, by_unit.sum(axis=0, keepdims=True) / (2 * amplitude))
            base.put(array[1:], by_unit / (2 * amplitude))
        host.skip_convolution()

    def _cell(self, host: Sublayer) -> tuple[np.ndarray, np.ndarray, float]:
        """The kernels from the input and from the state, and the size of a unit's output."""
        weights = host.weights
        if isinstance(host.config, mixers.RNNSSMConfig):
            return weights["input.kernel"], weights["transition.kernel"], 1
        kernels = weights["cell.dense_i.kernel"], weights["cell.dense_h.kernel"]
        if isinstance(host.config, mixers.ElmanConfig):
            return *kernels, 1
        # The input and output gates are open, and the cell forgets.
        host.view("cell.dense_h.bias", 4, -1)[:] = GAIN * np.array([[1], [-1], [0], [1]])
        drive, recurrent = (np.split(kernel, 4, axis=1)[2] for kernel in kernels)
        return drive, recurrent, math.tanh(1)
