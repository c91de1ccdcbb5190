"""Random programs that set five variables, swap them, and look up bits."""

import itertools
from typing import NamedTuple

import numpy as np

VARIABLES = "abcde"
SWAPS = tuple(itertools.combinations(range(len(VARIABLES)), 2))
NO_QUERY = -1

_ORDERS = list(itertools.permutations(range(len(VARIABLES))))
_ORDER_IDS = {order: index for index, order in enumerate(_ORDERS)}
_AFTER_SWAP = np.array(
    [
        [
            _ORDER_IDS[tuple(order[{i: j, j: i}.get(slot, slot)] for slot in range(len(order)))]
            for i, j in SWAPS
        ]
        for order in _ORDERS
    ]
)


class Programs(NamedTuple):
    """A batch of programs. A task without bits, variables or swaps has an empty axis there.

    Attributes:
      bits: `[B,m]`.
      values: `[B,5]`, the variables' starting values.
      swaps: `[B,n]`, indices into `SWAPS`.
      query_times: `[B,Q]`, how many swaps precede each query, or `NO_QUERY`.
      query_targets: `[B,Q]`, the variable asked about, or the index if there are no variables.
    """

    bits: np.ndarray
    values: np.ndarray
    swaps: np.ndarray
    query_times: np.ndarray
    query_targets: np.ndarray

    def answers(self) -> np.ndarray:
        result = self.query_targets
        if self.values.size:
            orders = np.zeros((self.swaps.shape[1] + 1, len(self.swaps)), int)
            for time, swap in enumerate(self.swaps.T):
                orders[time + 1] = _AFTER_SWAP[orders[time], swap]
            order = np.take_along_axis(orders.T, self.query_times, axis=1)
            result = np.take_along_axis(self.values, np.array(_ORDERS)[order, result], axis=1)
        return np.take_along_axis(self.bits, result, axis=1) if self.bits.size else result

    def in_order(self, swap_lines: np.ndarray, query_lines: np.ndarray) -> np.ndarray:
        """Merges `[B,n,...]` and `[B,Q,...]` arrays along axis 1, in the order that they run."""
        swap_times = np.broadcast_to(np.arange(self.swaps.shape[1]) + 0.5, self.swaps.shape)
        query_times = np.where(self.query_times == NO_QUERY, np.inf, self.query_times)
        order = np.argsort(np.hstack([swap_times, query_times]), axis=1, kind="stable")
        return np.hstack([swap_lines, query_lines])[np.arange(len(order))[:, None], order]
