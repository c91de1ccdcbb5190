"""jax-linear-attention and tokamax, each through its public function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import jax_work
from benchmarks.work import Outcome
from hybrid_jax.checks.cases import Case, DeltaCase

_OTHER_CHUNK_SIZES = (8, 16, 32, 128)  # Its default is 64.


def jla(case: Case, **options: Any) -> Outcome:
    """It picks its Hopper kernels where they take the shape, and otherwise its XLA form."""
    from jla.ops import linear_attention

    def op(segment_ids: jax.Array | None, **arrays: jax.Array) -> tuple[jax.Array, Any]:
        kind, arguments = _for_jla(case, arrays)
        shared = {"segment_ids": segment_ids, "output_final_state": case.state_tracking}
        return linear_attention(kind, **arguments, **shared, **options)

    return jax_work.recurrence(case, op)


def _for_jla(case: Case, x: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    match case.op:
        case "gated_delta_rule":
            return "kda" if x["g"].ndim == 4 else "gated_deltanet", x | {"use_qk_l2norm": True}
        case "delta_product":
            steps = {name: jax.lax.collapse(x[name], 1, 3) for name in ("k", "v", "beta")}
            return "gated_deltaproduct", x | steps | {"use_qk_l2norm": True}
        case "dplr":
            return "rwkv7", {n: x[n] for n in "qkvab"} | {"w": x["g"], "scale": case.key_size**-0.5}
        case "ssd":
            v, g = (x["x"] * x["dt"][..., None]).astype(case.dtype), x["dt"] * x["A"][None, None]
            shared = jax.default_backend() == "gpu"  # Only its Hopper kernels take groups.
            q, k = (x[name] if shared else jnp.repeat(x[name], case.group, 2) for name in "CB")
            return "simple_gla", {"q": q, "k": k, "v": v, "g": g, "scale": 1.0}
    return "mamba1", {"q": x["C"], "k": x["B"], "v": x["x"], "dt": x["dt"], "a": x["A"]}


def jla_best_other_chunk(case: DeltaCase) -> Outcome:
    if case.state_tracking:
        raise NotImplementedError("Tried for speed alone.")
    tried = [jla(case, chunk_size=n)._replace(note=f"chunks of {n}") for n in _OTHER_CHUNK_SIZES]
    return min(tried, key=lambda outcome: outcome.cost or ())


def tokamax(case: DeltaCase) -> Outcome:
    """Its Kimi Delta Attention with one gate for each head is the gated delta rule."""
    from tokamax.ops import kimi_delta_attention

    ids = case.segment_ids()

    def op(segment_ids: jax.Array | None, **arrays: jax.Array) -> tuple[jax.Array, Any]:
        o, state = kimi_delta_attention(
            *(arrays[name] for name in "qkv"),
            arrays["g"][..., None],
            arrays["beta"],
            per_channel_gate=False,
            use_qk_l2norm=True,
            output_final_state=case.state_tracking,
            segment_ids=None if segment_ids is None else segment_ids + 1,  # Its 0 is padding.
            max_num_segments=None if ids is None else int(ids.max()) + 1,
            # By default it would fall back on a token loop without saying so.
            implementation="mosaic" if jax.default_backend() == "tpu" else "xla",
        )
        return o, None if state is None else state[:, 0]

    heads_first = functools.partial(jnp.moveaxis, source=2, destination=0)
    heads_third = functools.partial(jnp.moveaxis, source=0, destination=2)
    return jax_work.recurrence(case, op, (heads_first, heads_third))
