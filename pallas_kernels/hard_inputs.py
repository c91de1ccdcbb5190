"""The inputs on which a Pallas kernel is verified. Each row of the batch is one kind.

Row 0 is packed and padded. Row 1 repeats one token with no decay, which for a delta rule at
beta = 2 is state tracking. Row 2 has gates that erase the state in mid-chunk, and all-zero keys.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.op_call import OpCall
from pallas_kernels.partitioning import Arrays

ROW_COUNT = 3
# Enough steps for the Hopper kernels to split the row, and not a multiple of any chunk size.
STEP_COUNT = 4150
_MAX_GROUPS, _MAX_GROUP_SIZE, _MAX_CHANNELS = 2, 4, 200


def reduce_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """A call's head sizes, with few heads. Kernels pair heads only in groups of an even size."""
    reduced = {**sizes, "B": ROW_COUNT, "T": STEP_COUNT // sizes.get("R", 1)}
    if "G" not in sizes:
        return reduced | {"H": min(sizes["H"], _MAX_CHANNELS)}
    group_count, group_size = min(sizes["G"], _MAX_GROUPS), sizes["H"] // sizes["G"]
    group_size = min(group_size, _MAX_GROUP_SIZE - group_size % 2)
    return reduced | {"G": group_count, "H": group_count * group_size}


def create_inputs(
    call: OpCall, sizes: Mapping[str, int], dtypes: Sequence[str]
) -> tuple[Arrays, Arrays]:
    """The op's arrays, and cotangents for its output and state."""
    assert call.create_hard_inputs is not None
    rng = np.random.default_rng(0)
    tokens = zip(call.create_hard_inputs(rng, sizes), dtypes, strict=True)
    arrays = tuple(x.astype(jnp.dtype(dtype)) for x, dtype in tokens)
    output_axes, state_axes = call.signature.results
    d_output = _draw_normal(rng, sizes, output_axes).astype(arrays[0].dtype)
    state, d_state = (_draw_normal(rng, sizes, state_axes) for _ in range(2))
    segment_ids = np.zeros((ROW_COUNT, sizes["T"]), np.int32)
    boundaries = sizes["T"] * np.array([0.02, 0.25, 0.26, 0.5, 0.9])
    segment_ids[0] = np.array([-1, 0, 1, 2, -1, 2])[np.digitize(np.arange(sizes["T"]), boundaries)]
    return (*arrays, state, segment_ids), (d_output, d_state)


def create_delta_rule_inputs(rng: np.random.Generator, sizes: Mapping[str, int]) -> Arrays:
    """q, k, v, g and beta. Keys are a little shorter than 1, to be stable without normalising."""
    steps = "BTR" if "R" in sizes else "BT"
    q, k, v = (_draw_normal(rng, sizes, axes) for axes in ("BTGK", f"{steps}GK", f"{steps}HV"))
    k *= 0.99 / np.linalg.norm(k, axis=-1, keepdims=True)
    g = rng.uniform(-0.1, 0, _get_shape(sizes, "BTH"))
    beta = rng.uniform(0, 2, _get_shape(sizes, f"{steps}H"))
    k[1], g[1], beta[1] = k[1].reshape(-1, sizes["K"])[0], 0, 2
    k[2, 5::41], g[2, 7::97], g[2, 11::211] = 0, -28, -np.inf
    return q, k, v, g, beta


def create_state_space_inputs(rng: np.random.Generator, sizes: Mapping[str, int]) -> Arrays:
    """x, dt, A, B and C, for `ssd` or `selective_scan`."""
    axes = ("BTHP", "H", "BTGN") if "G" in sizes else ("BTH", "HN", "BTN")
    x, B, C = (_draw_normal(rng, sizes, letters) for letters in (axes[0], axes[2], axes[2]))
    dt = 10 ** rng.uniform(-3, -1, _get_shape(sizes, "BTH"))
    A = -rng.uniform(1, 16, _get_shape(sizes, axes[1]))
    x[1], B[1], dt[1] = x[1, 0], B[1, 0], 1e-4
    B[2, 5::41], dt[2, 7::97] = 0, 200
    x[2, 7::97] /= 200  # So that these tokens hide no other.
    return x, dt, A, B, C


def _get_shape(sizes: Mapping[str, int], letters: str) -> tuple[int, ...]:
    return tuple(sizes[letter] for letter in letters)


def _draw_normal(rng: np.random.Generator, sizes: Mapping[str, int], letters: str) -> np.ndarray:
    return rng.standard_normal(_get_shape(sizes, letters), np.float32)
