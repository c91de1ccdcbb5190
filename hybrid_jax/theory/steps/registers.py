"""A Mamba layer as a bank of registers."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from hybrid_jax import mixers
from hybrid_jax.theory.signals import ONE, Signal, join
from hybrid_jax.theory.steps import base
from hybrid_jax.theory.steps.base import GAIN, Changes, Step, Sublayer

_SELECTION = 0.25  # B and C.


class Register(NamedTuple):
    """Where `when` is on, `h = gate h + max(0, value)`. Elsewhere `h` is kept. It starts at 0.

    Attributes:
      value: each entry is at least 1, or else 0 or at most -1.
      into: where each entry's `h` is written.
      when: 1 for on; 0 or less for off.
      gate: 0 overwrites, 1 counts, and -1 flips.
      value_lag: 1 takes the value from the token before, through the convolution.
      when_lag: the same for the condition.
    """

    value: Signal
    into: Signal
    when: Signal = ONE
    gate: float = 0
    value_lag: int = 0
    when_lag: int = 0


def counter(up: Signal, down: Signal, into: Signal) -> Register:
    """SiLU passes no negative increment, so each direction has a channel."""
    return Register(join(up, down), join(into, -into), gate=1)


@dataclasses.dataclass(frozen=True)
class Registers(Step):
    """The first channel is constant, and gives B and C. The conditions and the values follow."""

    registers: tuple[Register, ...]

    @property
    def home(self) -> str:
        return "signed_mamba" if any(x.gate < 0 for x in self.registers) else "mamba"

    @property
    def written(self) -> Signal:
        return join(*(x.into for x in self.registers))

    @property
    def _conditional(self) -> list[Register]:
        return [x for x in self.registers if x.when is not ONE]

    def needs(self, host: Sublayer) -> Changes | None:
        mixer, conditions = host.config, len(self._conditional)
        if not isinstance(mixer, mixers.MambaConfig):
            return None
        if self.home == "signed_mamba" and not mixer.negative_eigenvalues:
            return None
        channels = 1 + conditions + len(self.written)
        lagged = any(x.value_lag or x.when_lag for x in self.registers)
        changes = base.at_least(
            expansion=(mixer.expansion, math.ceil(channels / host.width)),
            step_rank=(mixer.rank(host.width), conditions),
            conv_size=(mixer.conv_size, 2 * lagged),
        )
        return changes | ({"normalize_selection": False} if mixer.normalize_selection else {})

    def fill(self, host: Sublayer) -> None:
        mixer, weights, conditional = host.config, host.weights, self._conditional
        rank, size = mixer.rank(host.width), mixer.state_size
        inputs = [(ONE, 0), *((x.when, x.when_lag) for x in conditional)]
        inputs += [(x.value, x.value_lag) for x in self.registers]
        host.put("input.kernel", host.reading(GAIN * join(*(signal for signal, _ in inputs))))
        if mixer.conv_size:
            lags = np.concatenate([[lag] * len(signal) for signal, lag in inputs]).astype(int)
            weights["conv.kernel"][-1 - lags, np.arange(len(lags))] = 1
        weights["selection.kernel"][0, [rank, rank + size]] = _SELECTION / GAIN
        base.put(weights["selection.kernel"][1:], np.eye(len(conditional)))
        weights["output_gate.kernel"][:] = host.reading(base.OPEN_GATE * ONE)
        scale = GAIN**2 * _SELECTION**2 * base.silu(base.OPEN_GATE)

        # dt is GAIN where a register is on, and about exp(-GAIN) where it is off.
        start, condition = 1 + len(conditional), 0
        for register in self.registers:
            own = slice(start, start := start + len(register.value))
            weights["step_bias"][own] = GAIN if register.when is ONE else -GAIN
            if register.when is not ONE:
                weights["step.kernel"][condition, own], condition = 2, condition + 1
            decay = (1 + register.gate) / 2 if mixer.negative_eigenvalues else register.gate
            host.view("log_decay_rate", -1, size)[own] = _log_rate(decay)
            weights["output.kernel"][own] = host.writing(register.into) / scale


def _log_rate(decay: float) -> float:
    if decay == 1:
        return base.NEVER_DECAYS
    return math.log(-math.log(decay) / GAIN) if decay else 0
