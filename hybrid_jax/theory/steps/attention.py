"""The first head of an attention layer as a lookup, by distance or by content."""

import abc
import dataclasses
import math

import numpy as np

from hybrid_jax import mixers
from hybrid_jax.theory.signals import ONE, Signal, join
from hybrid_jax.theory.steps import base
from hybrid_jax.theory.steps.base import Changes, Step, Sublayer

# The fastest rotary pair turns by 1 radian for each token, and 710 radians are almost 113 turns.
MAX_LOOK_BACK = 709
_MARGIN = 20.0  # Of the target's score over the log of all the others' weights.
_RECENCY = 4.0  # Of a match's score over that of the token before it.
_MOST_DRIFT = 0.25  # That rotation may take from a score.


@dataclasses.dataclass(frozen=True)
class _Fetch(Step):
    """Writes the `values` of one token among the last `window`, or among all for `None`."""

    values: Signal
    into: Signal
    window: int | None
    home = "attention"

    @property
    def written(self) -> Signal:
        return self.into

    @abc.abstractmethod
    def _scoring_needs(self, host: Sublayer) -> Changes: ...

    @abc.abstractmethod
    def _scoring(self, host: Sublayer) -> tuple[list[int], Signal, Signal]:
        """Channels of the head, and the queries and keys in them."""

    def needs(self, host: Sublayer) -> Changes | None:
        mixer = host.config
        if not isinstance(mixer, mixers.AttentionConfig):
            return None
        changes = base.at_least(head_size=(_head_size(host), len(self.values)))
        if _reach(host) < min(self.window or host.length, host.length):
            changes["window"] = self.window
        if mixer.positions == "learned":
            changes |= base.at_least(max_positions=(mixer.max_positions, host.length))
        if mixer.positions == "sinusoidal":  # They would add to the stream's channels.
            changes["positions"] = "none"
        if mixer.qk_norm_epsilon:
            changes["qk_norm_epsilon"] = None
        changed = dataclasses.replace(host, config=dataclasses.replace(mixer, **changes))
        return changes | self._scoring_needs(changed)

    def fill(self, host: Sublayer) -> None:
        mixer, size = host.config, _head_size(host)
        channels, queries, keys = self._scoring(host)
        heads = host.view("qkv.kernel", host.width, -1, size)
        heads[:, 0, channels] = host.reading(queries * math.sqrt(size))
        heads[:, mixer.heads, channels] = host.reading(keys)
        base.put(heads[:, mixer.heads + (mixer.kv_heads or mixer.heads)], host.reading(self.values))
        host.put("output.kernel", host.writing(self.into))
        host.skip_convolution()


@dataclasses.dataclass(frozen=True)
class LookBack(_Fetch):
    """Fetches from n tokens back. `turn` is the cosine and the sine of n."""

    turn: Signal

    def _scoring_needs(self, host: Sublayer) -> Changes:
        changes = base.at_least(head_size=(_head_size(host), 2))
        if host.config.positions != "rotary":
            changes["positions"] = "rotary"
        if not len(host.config.frequencies(_head_size(host))):
            changes["rotary_share"] = 1.0
        return changes | ({"window": self.window} if _reach(host) > MAX_LOOK_BACK + 1 else {})

    def _scoring(self, host: Sublayer) -> tuple[list[int], Signal, Signal]:
        """A token of age a scores in proportion to cos(a - n)."""
        gap = 1 - np.cos(np.arange(1, _reach(host))).max(initial=-1)
        gain = (_MARGIN + math.log(_reach(host))) / gap
        partner = len(host.config.frequencies(_head_size(host)))
        return [0, partner], self.turn * [gain, -gain], join(ONE, 0)


@dataclasses.dataclass(frozen=True)
class Lookup(_Fetch):
    """Fetches from the token whose keys match best. Entries lie in [-1, 1], and the best wins by 1.

    Given each token's `position`, the latest of several matches wins.
    """

    queries: Signal
    keys: Signal
    position: Signal | None = None

    def _scoring_needs(self, host: Sublayer) -> Changes:
        count = len(self.keys) + (self.position is not None)
        if len(self._steady_channels(host)) >= count:
            return {}
        changes = base.at_least(head_size=(_head_size(host), count))
        return changes | ({"positions": "none"} if host.config.positions == "rotary" else {})

    def _scoring(self, host: Sublayer) -> tuple[list[int], Signal, Signal]:
        lead = _MARGIN + math.log(_reach(host))
        queries, keys = self.queries * (lead / (1 - 2 * _MOST_DRIFT)), self.keys
        if self.position is not None:
            queries = join(self.queries * (lead + _RECENCY * _reach(host)), _RECENCY)
            keys = join(keys, self.position)
        return self._steady_channels(host)[: len(keys)], queries, keys

    def _steady_channels(self, host: Sublayer) -> list[int]:
        """Those that do not rotate. One of each slow pair will do, if matches need no order."""
        size = _head_size(host)
        if host.config.positions != "rotary":
            return list(range(size))
        angles = host.config.frequencies(size) * _reach(host)
        slow = np.cumsum(angles[::-1] ** 2 / 2) <= (_MOST_DRIFT if self.position is None else -1)
        return [*range(2 * len(angles), size), *np.arange(len(angles))[::-1][slow].tolist()]


def _head_size(host: Sublayer) -> int:
    return host.config.head_size or host.width // host.config.heads


def _reach(host: Sublayer) -> int:
    return host.config.window or host.length
