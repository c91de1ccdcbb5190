"""`hybrid-jax doctor` names a wrong or a broken kernel. test_docs.py runs real checks."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from hybrid_jax.checks import cases, doctor, oracles
from hybrid_jax.checks.cases import AttentionCase, DeltaCase

CASE = DeltaCase(2, 24, 2, 8, 4, "float32", packed=True)


def right(segment_ids, **arrays):
    return doctor.recurrence(CASE, "reference", segment_ids, **arrays)


def scaled(factor):
    return lambda ids, v, **arrays: right(ids, v=v * factor, **arrays)


def broken(segment_ids, **arrays):
    raise RuntimeError("out of registers")


def test_each_fault_is_named_and_the_other_checks_go_on(command, monkeypatch):
    kernels = {"broken": broken, "off": scaled(1.001), "nan": scaled(np.nan), "right": right}
    checks = [doctor.Check(name, function, CASE) for name, function in kernels.items()]
    monkeypatch.setattr(doctor, "checks", lambda device: checks)
    code, out, _ = command("doctor")
    rows = {line.split()[0]: line for line in out.splitlines() if line}
    assert code == 1
    assert rows["broken"].endswith("FAILED: RuntimeError: out of registers")
    assert "o is off by 0.001, past 0.0001" in rows["off"]
    assert "o is off by nan" in rows["nan"]
    assert rows["right"].endswith("ok")
    assert "3 checks failed" in out


@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        (
            types.SimpleNamespace(platform="gpu", device_kind="GPU", compute_capability="9.0"),
            "mosaic_gpu",
        ),
        (types.SimpleNamespace(platform="tpu", device_kind="TPU v5"), "mosaic_tpu"),
        (types.SimpleNamespace(platform="gpu", device_kind="GPU", compute_capability="8.0"), None),
    ],
)
def test_a_chip_gets_its_own_kernel_and_fused_attention(device, kernel):
    checks = list(doctor.checks(device))
    pallas = {check.kernel.split()[1].rstrip(",") for check in checks if "mosaic" in check.kernel}
    assert pallas == {kernel} - {None}
    ops = {check.case.op for check in checks if "mosaic" in check.kernel}
    assert ops == {op for op, offered in pk.OPS.items() if kernel in offered}
    assert any(isinstance(x.case, AttentionCase) and x.case.dtype == "bfloat16" for x in checks)


def test_every_xla_form_of_every_op_is_checked():
    checked = {x.kernel for x in doctor.checks(types.SimpleNamespace(platform="cpu"))}
    forms = {f"{op} {name}" for op in pk.OPS for name in pk.OPS[op] if "mosaic" not in name}
    assert forms <= checked


@pytest.mark.parametrize(
    ("case", "left_out"),
    [(CASE, set()), (cases.DualCase(2, 8, 4, 3, 2, "float32", group=2), {"d_A", "d_B", "d_C"})],
)
def test_a_large_case_is_checked_on_its_last_row_and_head(monkeypatch, case, left_out):
    whole = oracles.expected(case)
    monkeypatch.setattr(cases, "_MOST_CHECKED_ELEMENTS", 1)
    part, picked = oracles.expected(case), case.checked(whole)
    assert whole.keys() - picked.keys() == left_out
    np.testing.assert_allclose(part["o"][0, :, 0], whole["o"][-1, :, -1], atol=1e-12)
    for name, x in picked.items():
        np.testing.assert_allclose(part[name], x, atol=1e-12)


@pytest.mark.parametrize("keys", ["random", "similar", "swaps"])
def test_every_framework_gets_the_same_inputs_in_bfloat16(keys):
    arrays = DeltaCase(1, 9, 1, 8, 8, "bfloat16", keys=keys).arrays()
    for name in ("q", "k", "v", "d_o"):
        np.testing.assert_array_equal(arrays[name].astype(jnp.bfloat16).astype(float), arrays[name])


def test_the_floor_at_the_usual_shape():
    assert round(DeltaCase(8, 4096, 16, 128, 128, "bfloat16").floor_bytes / 1e6) == 1489
