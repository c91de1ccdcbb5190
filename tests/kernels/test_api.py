"""The ops' errors and dispatch, and the chunked forms at any shape and schedule."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from hybrid_jax.checks import accuracy, cases
from pallas_kernels import devices
from pallas_kernels.delta_rule import chunked
from pallas_kernels.xla import schedules
from tests.kernels import suite, test_dplr, test_gated_delta_rule, test_state_space

DELTA = cases.DeltaCase(2, 40, 4, 8, 6, "bfloat16", group=2)
CHANNEL_GATE = cases.ChannelGateCase(2, 40, 4, 8, 6, "bfloat16")
PRODUCT = cases.ProductCase(2, 40, 4, 8, 6, "bfloat16")
LOW_RANK = cases.LowRankCase(2, 40, 4, 8, 6, "bfloat16")
DUAL = cases.DualCase(2, 40, 4, 8, 6, "bfloat16", group=2)
SELECTIVE = cases.SelectiveCase(2, 40, 4, 8, 1, "bfloat16")
DIAGONAL = cases.DiagonalCase(2, 40, 4, 8, 1, "bfloat16")
MATRIX = cases.MatrixCase(2, 40, 4, 8, 1, "bfloat16")
EVERY_OP = [DELTA, CHANNEL_GATE, PRODUCT, LOW_RANK, DUAL, SELECTIVE, DIAGONAL, MATRIX]
CHUNKED = [
    test_gated_delta_rule.TestChunked,
    test_state_space.TestDualChunked,
    test_state_space.TestSelectiveChunked,
    pytest.param(test_gated_delta_rule.TestChannelGateChunked, marks=pytest.mark.thorough),
    pytest.param(test_gated_delta_rule.TestProductChunked, marks=pytest.mark.thorough),
    pytest.param(test_dplr.TestChunked, marks=pytest.mark.thorough),
]


def abstract(case, **changes):
    """A change is an array's shape or dtype, or a field of the case."""
    own = {name: changes.pop(name) for name in list(changes) if name not in vars(case)}
    case = dataclasses.replace(case, **changes)
    kinds = {name: [case.shape(name), case.dtype_of(name)] for name in case.arguments}
    for name, change in own.items():
        kinds.setdefault(name, [None, "float32"])[isinstance(change, str)] = change
    return {name: jax.ShapeDtypeStruct(*kind) for name, kind in kinds.items()}


def trace(case, arrays, **options):
    return str(jax.make_jaxpr(functools.partial(getattr(pk, case.op), **options))(**arrays))


def runs_pallas(function, arrays):
    return "pallas_call" in str(jax.make_jaxpr(function)(**arrays))


@pytest.mark.parametrize("case", EVERY_OP, ids=lambda case: type(case).__name__)
def test_a_wrong_shape_or_dtype_of_any_argument_is_named(case):
    shapes = {name: case.shape(name) for name in (*case.arguments, "initial_state")}
    first = "b" if case is MATRIX else case.arguments[0]  # It sets the sizes.
    for name, shape in (shapes | {"segment_ids": (2, 40)}).items():
        if name != first:
            with pytest.raises(ValueError, match=rf"^{name} must have shape \[\w=.*got \(3,"):
                trace(case, abstract(case, **{name: (3, *shape[1:])}))
        dtype = "float32" if name == "segment_ids" else "int32"
        with pytest.raises(TypeError, match=f"^{name} must have dtype .*; got {dtype}"):
            trace(case, abstract(case) | {name: jax.ShapeDtypeStruct(shape, dtype)})
    with pytest.raises(TypeError, match=f"^{first} must be an array; got None"):
        trace(case, abstract(case) | {first: None})
    with pytest.raises(ValueError, match="must not be empty"):
        trace(case, abstract(case, length=0))
    with pytest.raises(ValueError, match=r"past the limit of 2\*\*31 - 1 elements"):
        trace(case, abstract(case, batch=2**12, length=2**18))


@pytest.mark.parametrize(
    ("case", "changes", "implementation", "message"),
    [
        (DELTA, {"k": (2, 40, 2, 9)}, None, r"k must have shape \[B=2, T=40, H=2, K=8\]"),
        (DELTA, {"v": (2, 40, 3, 6)}, None, "v has 3 heads, not a multiple of the 2"),
        (DELTA, {"v": "float32"}, None, "v must have dtype bfloat16"),
        (DELTA, {}, "triton", "one of reference, associative_scan"),
        (DELTA, {"dtype": "float32"}, "mosaic_gpu", "takes bfloat16"),
        (DELTA, {"value_size": 257}, "mosaic_tpu", "up to 256"),
        (CHANNEL_GATE, {}, "mosaic_gpu", "each channel: implementation .* reference, chunked;"),
        (PRODUCT, {"k": (2, 40, 4, 8)}, None, r"k must have shape \[B=2, T=40, R, H=4, K=8\]"),
        (PRODUCT, {"factors": 129}, None, "R=129 factors, past the limit of 128"),
        (LOW_RANK, {}, "associative_scan", "dplr: implementation .* reference, chunked;"),
        (DUAL, dict.fromkeys("BC", (2, 40, 3, 8)), None, "4 heads, not a multiple of the 3 groups"),
        (DUAL, {"dtype": "float32"}, "mosaic_tpu", "takes bfloat16 x, B and C"),
        (SELECTIVE, {"key_size": 65}, "mosaic_gpu", "up to 64; got N=65"),
        (DIAGONAL, {}, "mosaic_tpu", "diagonal_scan: implementation must be"),
        (MATRIX, {}, "chunked", "matrix_scan: implementation .* reference, associative_scan;"),
        (MATRIX, {"A": (2, 40, 4, 8, 7)}, None, r"A must have shape \[.*N=8, N=8\]"),
    ],
)
def test_bad_arguments_are_named(case, changes, implementation, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trace(case, abstract(case, **changes), implementation=implementation)


@pytest.mark.parametrize("implementation", ["mosaic_gpu", "mosaic_tpu"])
@pytest.mark.parametrize("case", [DUAL, SELECTIVE], ids=lambda case: case.op)
def test_a_kernel_without_its_chip_raises_with_the_reason(case, implementation):
    if devices.get_native_kernel(devices.get_target()) == implementation:
        pytest.skip("The chip is attached.")
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in abstract(case).items()}
    with pytest.raises(ValueError, match="interpret"):
        getattr(pk, case.op)(**arrays, implementation=implementation)


def test_the_context_overrides_the_choice_even_in_a_traced_function():
    function = jax.jit(pk.gated_delta_rule)
    named = functools.partial(pk.gated_delta_rule, implementation="chunked")
    assert not runs_pallas(function, abstract(DELTA))
    with pk.use_implementation("mosaic_tpu"):
        assert runs_pallas(function, abstract(DELTA))
        assert not runs_pallas(named, abstract(DELTA))
    assert not runs_pallas(function, abstract(DELTA))


def test_the_context_sets_ops_apart_and_passes_over_those_that_lack_its_choice():
    with pk.use_implementation("mosaic_tpu", ssd="reference"):
        taken = [x for x in EVERY_OP if "pallas_call" in trace(x, abstract(x))]
    assert taken == [DELTA, PRODUCT, SELECTIVE]
    with pytest.raises(ValueError, match="dplr: implementation must be"):
        pk.use_implementation(dplr="mosaic_tpu")
    with pytest.raises(ValueError, match="'sdd' is not an op"):
        pk.use_implementation(sdd="chunked")


@pytest.mark.parametrize("case", EVERY_OP[:-1], ids=lambda case: type(case).__name__)
@pytest.mark.parametrize("is_jitted", [False, True])
def test_forward_mode_names_the_implementation_that_has_it(case, is_jitted):
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in abstract(case).items()}
    op = (
        jax.jit(lambda x: getattr(pk, case.op)(**x))
        if is_jitted
        else lambda x: getattr(pk, case.op)(**x)
    )
    with pytest.raises(TypeError, match=f"^{case.op}: .* no forward-mode .*'reference'"):
        jax.jit(lambda x: jax.jvp(op, (x,), (x,))).lower(arrays)
    with pk.use_implementation("reference"):
        jax.eval_shape(lambda x: jax.jvp(op, (x,), (x,)), arrays)


@pytest.mark.parametrize("implementation", ["mosaic_gpu", "mosaic_tpu"])
def test_derivatives_that_a_kernel_lacks_name_an_implementation(implementation):
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in abstract(DUAL).items()}

    def compute_loss(x):
        y, _ = pk.ssd(**arrays | {"x": x}, implementation=implementation, interpret=True)
        return (y * y).sum()

    with pytest.raises(TypeError, match=f"'{implementation}' has no forward-mode .*'reference'"):
        jax.jvp(compute_loss, (arrays["x"],), (arrays["x"],))
    with pytest.raises(TypeError, match=r"no second derivatives.*'chunked'"):
        jax.grad(lambda x: jax.grad(compute_loss)(x).sum())(arrays["x"])


def test_chunked_has_second_derivatives():
    case = dataclasses.replace(DELTA, dtype="float32", length=20)
    arrays = {name: case.draw(name) for name in case.arguments}

    @functools.partial(jax.jit, static_argnums=0)
    def compute_hessian_product(implementation, k):
        def compute_loss(k):
            o, _ = pk.gated_delta_rule(
                **arrays | {"k": k}, **case.options, implementation=implementation
            )
            return (o * o).sum()

        return jax.jvp(jax.grad(compute_loss), (k,), (arrays["q"],))[1]

    actual, expected = (compute_hessian_product(x, arrays["k"]) for x in ("chunked", "reference"))
    assert accuracy.relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("checks", CHUNKED)
@settings(max_examples=2)
@given(seed=st.integers(0, 1000))
def test_chunked_at_any_shape_with_any_segments(checks, seed):
    rng = np.random.default_rng(seed)
    length, heads, group, key_size, value_size = rng.integers([2, 1, 1, 2, 1], [80, 4, 3, 20, 20])
    sizes = {"heads": heads * group, "group": group, "key_size": key_size, "value_size": value_size}
    ids = rng.integers(-1, 2, size=(1, length), dtype=np.int32).repeat(3, axis=1)[:, :length]
    checks().check(checks().draw(batch=1, length=length, seed=seed, **sizes), ids)


@pytest.mark.parametrize("checks", CHUNKED[1:])
def test_chunked_as_on_an_accelerator(checks, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    arrays = checks().draw(length=201)  # A length of its own, so that it is traced anew.
    checks().set_gate(arrays, np.s_[1, 70:100], -127.0)
    checks().check(
        arrays, np.repeat([[0, 1, -1, 1]] * 2, [30, 100, 11, 60], axis=1).astype("int32")
    )


def test_several_blocks_of_large_chunks_on_hard_inputs():
    """As on an accelerator. The last block is part padding."""
    checks = test_gated_delta_rule.TestChunked()
    arrays = checks.draw(length=1000, heads=1, group=1, key_size=128, value_size=32)
    arrays["k"][0] = cases.state_tracking_keys("repeated", arrays["k"][0].shape)
    arrays["g"][0], arrays["beta"][0], arrays["g"][1, 70:100] = 0, 1.999, -127
    options = {"scale": 0.5, "normalize_qk": True}
    schedule = schedules.for_state("gpu", 1000, (2, 1, 128, 32))._replace(block_chunks=6)
    op = functools.partial(chunked.gated_delta_rule, schedule=schedule, **options)
    run = jax.jit(functools.partial(suite.pullback_by_name, lambda arrays: op(**arrays)))
    prepared = checks.prepare(arrays)
    actual, expected = jax.device_get(run(*prepared)), checks.oracle(*prepared, **options)
    for row in range(2):
        pair = ({name: x[row] for name, x in results.items()} for results in (actual, expected))
        checks.assert_close(*pair, state_tracking=row == 0)


def temporary_bytes(case, **changes):
    loss = jax.grad(lambda arrays: getattr(pk, case.op)(**arrays)[0].sum())
    compiled = jax.jit(loss).lower(abstract(case, dtype="float32", **changes)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (DELTA, 16),
        *(pytest.param(case, 128, marks=pytest.mark.thorough) for case in EVERY_OP[:-1]),
    ],
)
def test_temporaries_are_linear_in_length(case, size):
    sizes = {"batch": 1, "key_size": size, "value_size": size}
    short, long = (temporary_bytes(case, length=length, **sizes) for length in (4096, 40960))
    assert long <= 10 * short


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_selective_scan_never_holds_a_state_for_every_token(platform, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: platform)
    sizes = {"batch": 2, "length": 2048 + (platform == "gpu"), "heads": 512}
    assert temporary_bytes(SELECTIVE, **sizes, key_size=16) < 4 * 2 * 2048 * 512 * 16 / 2
