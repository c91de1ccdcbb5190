"""Linear recurrences as array functions, with XLA forms and Pallas kernels.

Axis letters: B batch, T time, H heads (of keys, where HV counts those of values), K key size,
V value size, R factors, G groups of heads, P head size, D channels, N state size, C tokens in a
chunk.
"""

from pallas_kernels.delta_rule.api import delta_product, gated_delta_rule
from pallas_kernels.diagonal.api import diagonal_scan
from pallas_kernels.dispatch import OPS, use_implementation
from pallas_kernels.low_rank.api import dplr
from pallas_kernels.matrix.api import matrix_scan
from pallas_kernels.op_call import IMPLEMENTATIONS, Implementation
from pallas_kernels.selective.api import selective_scan
from pallas_kernels.sequence_shards import over_sequence_shards
from pallas_kernels.state_space_dual.api import ssd

__all__ = [
    "IMPLEMENTATIONS",
    "OPS",
    "Implementation",
    "delta_product",
    "diagonal_scan",
    "dplr",
    "gated_delta_rule",
    "matrix_scan",
    "over_sequence_shards",
    "selective_scan",
    "ssd",
    "use_implementation",
]
