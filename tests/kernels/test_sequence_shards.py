"""Rows cut into shards, against the float64 token loop on whole rows."""

import functools
import inspect

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from hybrid_jax.checks import cases, oracles
from hybrid_jax.checks.accuracy import relative_error
from tests.kernels.suite import pullback_by_name

SIZES = 2, 12, 2, 4, 3, "float32"
KINDS = [cases.ProductCase, cases.LowRankCase, cases.DualCase, cases.SelectiveCase]
KINDS += [cases.ChannelGateCase, cases.DiagonalCase, cases.MatrixCase]
# In shards of 3: a document that opens after a shard of padding, and one that goes on after it.
IDS = np.int32(
    [[0, 0, 0, -1, -1, -1, -1, 1, 1, 2, 2, 2], [-1, 5, 5, 5, 5, 5, -1, -1, -1, 5, 5, -1]]
)


@pytest.mark.parametrize(
    "kind", [cases.DeltaCase, *(pytest.param(x, marks=pytest.mark.thorough) for x in KINDS)]
)
def test_padding_segments_and_both_states(kind):
    """A named `vmap` stands in for four devices."""
    case = kind(*SIZES)
    arrays = {name: case.draw(name) for name in (*case.arguments, "initial_state")}
    cotangents = case.draw("d_o"), case.draw("d_state")
    op = pk.over_sequence_shards(getattr(pk, case.op), "time")

    in_order = list(inspect.signature(getattr(pk, case.op)).parameters)[: len(case.arguments)]

    def cut(x):
        return x.reshape(2, 4, 3, *x.shape[2:])

    def whole(arrays):
        def shard(own, ids):
            given = (own.get(name, arrays[name]) for name in in_order)
            start = arrays["initial_state"]
            return op(
                *given,
                initial_state=start,
                segment_ids=ids,
                implementation="reference",
                **case.options,
            )

        timed = {name: cut(x) for name, x in arrays.items() if "T" in case.letters(name)}
        o, state = jax.vmap(shard, 1, 1, axis_name="time")(timed, cut(IDS))
        return jax.lax.collapse(o, 1, 3), state[:, 0]

    actual = jax.jit(functools.partial(pullback_by_name, whole))(arrays, cotangents)
    expected = oracles.recurrence(case.op, arrays, cotangents, segment_ids=IDS, **case.options)
    errors = {name: relative_error(x, expected[name]) for name, x in actual.items()}
    assert all(error < 1e-5 for error in errors.values()), errors


def test_it_passes_the_checks_of_shard_map():
    case, time = cases.DeltaCase(*SIZES), P(None, "time")
    op = pk.over_sequence_shards(pk.gated_delta_rule, "time")
    mesh = jax.make_mesh((1,), ("time",), (AxisType.Auto,), devices=jax.devices()[:1])
    sharded = jax.shard_map(lambda *x: op(*x)[0], mesh=mesh, in_specs=time, out_specs=time)
    gradient = jax.grad(lambda *x: sharded(*x).sum())
    assert jax.eval_shape(gradient, *map(case.draw, case.arguments)).shape == case.shape("q")
