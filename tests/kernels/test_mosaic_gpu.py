"""What the shared suite cannot see of the Hopper kernels: machine code, traffic, splits, races.

Work that depends on how JAX starts up runs in a process of its own, on the CPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from hybrid_jax.checks import oracles
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.checks.cases import state_tracking_keys
from pallas_kernels import devices
from pallas_kernels.delta_rule.mosaic_gpu import forward as forward_scans
from pallas_kernels.delta_rule.mosaic_gpu import pieces, roles
from pallas_kernels.delta_rule.mosaic_gpu.plan import Plan, launch
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Stream
from tests.kernels import h100, targets, traffic
from tests.kernels import test_delta_rule_mosaic_gpu as suite
from tests.kernels.targets import TARGETS, DualTarget, Target, forward

NAMES = ("q", "k", "v", "g", "beta", "initial_state")
RACE_REPORT = "RACE DETECTED"

needs_cuda_plugin = pytest.mark.skipif(
    not h100.has_cuda_plugin(), reason="JAX's CUDA plugin is not installed; it exists for Linux"
)


def draw(*sizes):
    rng = np.random.default_rng(0)
    q, k, v, g, beta, state = (
        jnp.asarray(rng.normal(size=x.shape), x.dtype)
        for x in Target(*sizes, initial_state=True).arrays
    )
    return q, k, v, -0.03 * jnp.abs(g), 1 + jnp.tanh(beta), state


interpreted = functools.partial(forward, interpret=True)


def plain_ensemble(q, k, v, g, beta, _):
    """Both passes under vmap with shared keys, without normalising or an initial state."""
    member = functools.partial(h100.both_passes, functools.partial(forward, normalize_qk=False))
    return jax.vmap(lambda q, v: member(q, k, v, g, beta))(jnp.stack([q, -q]), jnp.stack([v, -v]))


@pytest.fixture(scope="module")
def compiler():
    with h100.fresh_process() as process:
        yield process


def assert_sound(report):
    assert report.kernels
    for kernel in report.kernels:
        assert kernel.wgmma_instructions > 0, kernel
        assert kernel.spilled_bytes == 0, kernel
        assert not kernel.serialized_wgmma, kernel
        assert not kernel.negates_accumulator, kernel


# In tensors the size of q or x: each pass, and the part of both that is XLA's. The target without
# decay runs the same kernels as the first, and that with an initial state those of the split row.
TRAFFIC_LIMITS = {
    "8 × 4096 × 16 × 128": (6.5, 14, 0.2),
    "8 × 4096 × 16 × 128, packed": (6.5, 14, 0.2),
    "1 × 32768 × 16 × 128": (11.6, 18.2, 1.5),
    "1 × 32768 × 16 × 128, packed": (11.6, 18.2, 1.5),
    "2 × 4096 × 30 × 96/192": (11.7, 32.6, 6.3),
    "32 × 512 × 4 × 64": (8.7, 9.7, 0.4),
    "8 × 4096 × 16 × 128, 2 factors": (17.8, 32.8, 10.4),
    "8 × 4096 × 32 × 64, N = 128, G = 1": (4.6, 15.3, 2.7),
    "8 × 4096 × 32 × 64, N = 128, G = 1, packed": (4.6, 15.3, 2.7),
    "8 × 4096 × 32 × 64, N = 128, G = 8": (4.6, 16.2, 3.6),
    "1 × 32768 × 32 × 64, N = 128, G = 1": (6.8, 18.8, 3),
    "1 × 32768 × 32 × 64, N = 128, G = 1, packed": (6.8, 18.8, 3),
    "8 × 4096 × 16 × 128, N = 128, G = 16": (4.6, 13, 0.5),
    "32 × 512 × 8 × 64, N = 16, G = 1": (3.7, 5.5, 1.3),
}


def target_parameter(name):
    """A split row has every kernel, and a packed one the most code. They are the default run."""
    marks = () if name.startswith("1 ×") and name.endswith("packed") else pytest.mark.thorough
    return pytest.param(name, marks=marks, id=name.replace(" × ", "x").replace(" = ", ""))


@pytest.mark.compiles_kernels
@needs_cuda_plugin
@pytest.mark.parametrize("name", [target_parameter(name) for name in TRAFFIC_LIMITS])
def test_machine_code_prefetch_and_traffic_at_a_target(compiler, name):
    (target,) = (target for target in TARGETS if str(target) == name)
    report = compiler.submit(target.compile).result()
    assert_sound(report)
    for kernel in report.traffic:
        assert 1 <= kernel.lead < 3, kernel
        assert kernel.blocks >= 0.9 * pieces.MULTIPROCESSORS, kernel
    moved = np.array([*targets.bytes_of_passes(report), sum(report.xla_bytes)])
    assert all(moved[:2] > target.floors)
    assert all(moved / target.unit <= TRAFFIC_LIMITS[name]), moved / target.unit


@pytest.mark.compiles_kernels
@needs_cuda_plugin
@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [(1, 1, 4), (2, 128, 64), (1, 96, 192), (1, 256, 256)], ids=str)
def test_machine_code_for_ssd_on_one_token(compiler, sizes):
    target = DualTarget(1, 1, *sizes, initial_state=True)
    assert_sound(compiler.submit(target.compile).result())


@pytest.mark.compiles_kernels
@needs_cuda_plugin
@pytest.mark.thorough
def test_machine_code_for_an_ensemble_of_the_widest_heads(compiler):
    arrays = Target(1, 1, 1, 256, 256).arrays
    assert_sound(compiler.submit(h100.report, plain_ensemble, *arrays).result())


def test_the_counter_agrees_with_a_count_by_hand():
    """Two bands read the keys, T and the gates, and the second band overhangs the values."""
    arrays = Target(1, 192, 1, 96, 192).arrays
    keys, values, square, vector, state = 192 * 96 * 2, 192 * 192 * 2, 192 * 128, 192 * 4, 96 * 768
    inverse, scan = traffic.of_kernels(jax.make_jaxpr(forward)(*arrays).jaxpr)
    assert inverse.bytes == keys + square + 5 * vector
    assert scan.bytes == 2 * (2 * keys + square + 3 * vector) + 2 * values + state


@pytest.mark.parametrize(
    ("rows", "length", "heads", "expected"),
    [(1, 32768, 16, 8), (1, 32767, 16, 8), (2, 8192, 16, 4), (8, 4096, 16, 1), (1, 2048, 1, 1)],
)
def test_only_long_rows_that_leave_the_chip_idle_are_split(rows, length, heads, expected):
    plan = Plan(rows, pl.cdiv(length, 64), heads, heads, 128, 128, 1.0, True, False, False)
    assert pieces.count(plan, length) == expected


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("only_decay", [False, True])
def test_each_piece_starts_where_the_one_before_it_ends(reverse, has_start, only_decay):
    rng = np.random.default_rng(0)
    maps, offsets = rng.normal(size=(2, 2 * 4, 1, 3, 3)).astype(np.float32)
    start = rng.normal(size=(2, 1, 3, 3)).astype(np.float32) * has_start
    maps = maps[:, :, :1] if only_decay else maps
    states = pieces.chain(4, maps, offsets, start if has_start else None, reverse=reverse)
    for piece in range(4)[:: -1 if reverse else 1]:
        np.testing.assert_allclose(states[piece::4], start, atol=1e-4)
        own = maps[piece::4]
        carried = own * start if only_decay else (own.mT if reverse else own) @ start
        start = carried + offsets[piece::4]


@pytest.mark.thorough
@pytest.mark.mosaic_gpu
def test_split_rows_match_the_token_loop(monkeypatch, capfd):
    """Three rows track state. One has padding across the pieces' edge, and then a reset."""
    monkeypatch.setattr(pieces, "count", lambda plan, length: 2)
    kinds, checks = ("similar", "swaps", "repeated"), suite.Test_mosaic_gpu()
    arrays = checks.draw(batch=4, length=250, key_size=64, value_size=32)
    for row, kind in enumerate(kinds):
        arrays["k"][row] = state_tracking_keys(kind, arrays["k"].shape[1:])
        arrays["g"][row], arrays["beta"][row] = 0, 2
    ids = np.zeros((4, 250), np.int32)
    ids[3] = np.repeat([0, -1, 0, 1], [120, 20, 60, 50])
    expected = checks.oracle(*checks.prepare(arrays), segment_ids=ids)
    actual = checks.run(arrays, ids)
    for row, kind in enumerate((*kinds, None)):
        rows = ({n: x[n][row] for n in x} for x in (actual, expected))
        checks.assert_close(*rows, state_tracking=kind is not None)
    assert RACE_REPORT not in capfd.readouterr().out


def errors_of_both_passes(function, arrays):
    (o, state), gradients = jax.jit(functools.partial(h100.both_passes, function))(*arrays)
    actual = dict(
        zip(("o", "state", *(f"d_{n}" for n in NAMES)), (o, state, *gradients), strict=True)
    )
    expected = oracles.recurrence(
        "gated_delta_rule", dict(zip(NAMES, arrays, strict=True)), (o, state), normalize_qk=True
    )
    return {name: relative_error(x, expected[name]) for name, x in actual.items()}


def with_one_key_head(q, k, *rest):
    return q[:, :, :1], k[:, :, :1], *rest


def interpret_on_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.make_mesh((2,), ("heads",), (AxisType.Auto,))
    tokens, state = P(None, None, "heads"), P(None, "heads")
    specs = (P(), P(), tokens, tokens, tokens, state)  # The devices share one key head.
    sharded = jax.shard_map(interpreted, mesh=mesh, in_specs=specs, out_specs=(tokens, state))
    assert roles.interpreter_has_threads()
    split_rows = with_one_key_head(*draw(1, 4096, 2, 8, 8))
    jax.eval_shape(functools.partial(h100.both_passes, sharded), *split_rows)
    # Three warpgroups, a band that overhangs the head, a stage that is used twice, and a replay.
    forward_scans._SHORT_ROW = 2
    arrays = with_one_key_head(*draw(1, 130, 2, 96, 192))
    return h100.with_output(lambda: errors_of_both_passes(sharded, arrays))


@pytest.mark.thorough
def test_concurrent_warpgroups_under_shard_map_are_right_and_free_of_races():
    with h100.fresh_process(PJRT_NPROC="8") as process:
        errors, output = process.submit(interpret_on_two_devices).result()
    assert max(errors.values()) < 1e-2, errors
    assert RACE_REPORT not in output


def refill_a_buffer_in_use(commits_first):
    def body(block, source, total, *, loads):
        stream = Stream(lambda step: [source.at[step]], 2, *loads)
        stream.start(0)

        @pl.loop(0, 2)
        def _(step):
            (buffer,) = stream.wait(step)
            total[step] = buffer[...]
            if commits_first:
                plgpu.commit_smem()
            stream.start(step + 1)

    plan = Plan(1, 1, 1, 1, 64, 64, 1.0, normalize_qk=False, interpret=True, take_turns=True)
    ones = jnp.ones((2, 128))
    scratch = {"loads": Stream.scratch(plgpu.SMEM((1, 128), jnp.float32))}
    arguments = (plan, "copy", body, ones, jax.ShapeDtypeStruct(ones.shape, ones.dtype), scratch)
    try:
        return h100.with_output(lambda: np.asarray(launch(*arguments, parts=1, warpgroups=1)))[1]
    except jax.errors.JaxRuntimeError as error:
        return str(error)


def test_a_race_is_reported(compiler):
    """JAX 0.11 only prints a race, so tests must read standard output. JAX 0.12 raises."""
    safe, racy = compiler.map(refill_a_buffer_in_use, [True, False])
    assert safe == ""
    assert RACE_REPORT in racy


@pytest.mark.thorough
@pytest.mark.mosaic_gpu
def test_repeated_key_with_beta_just_under_two():
    """Here, unlike at 2, the inverse is inexact in bfloat16, and its errors repeat and add up."""
    betas = np.float32([1.998, 1.9999])
    q, k, v, g, *_ = draw(1, 2048, len(betas), 64, 64)
    k = jnp.broadcast_to(k[0, 0, 0], k.shape)
    interpret = devices.get_native_kernel(devices.get_target()) != "mosaic_gpu"
    _, state = forward(q, k, v, None, jnp.broadcast_to(betas, g.shape), interpret=interpret)

    key = np.asarray(k[0, 0, 0], np.float64)
    key /= np.sqrt(key @ key + 1e-6)
    for head, beta in enumerate(np.float64(betas)):
        weights = beta * (1 - beta * key @ key) ** np.arange(v.shape[1])[::-1]
        expected = np.outer(key, weights @ np.asarray(v[0, :, head], np.float64))
        assert relative_error(state[0, head], expected) < 1e-2, beta
