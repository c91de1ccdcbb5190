"""`diagonal_scan` and `matrix_scan`."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from hybrid_jax.checks import cases
from pallas_kernels import devices
from pallas_kernels.diagonal import chunked
from tests.kernels import suite
from tests.kernels.suite import LENGTH, Suite


class ScanSuite(Suite):
    other_shapes = tuple(
        {"batch": 1, "length": length, "heads": heads, "key_size": size}
        for length, heads, size in [(1, 1, 1), (63, 1, 8), (65, 3, 24), (128, 4, 1), (70, 1, 96)]
    )

    def set_gate(self, arrays, where, gate):
        arrays[self.case.arguments[0]][where] *= np.exp(gate)


class DiagonalSuite(ScanSuite):
    shared_case = cases.DiagonalCase(2, LENGTH, 2, 5, 1, "float32")

    def test_signs_are_tracked_exactly_for_thousands_of_tokens(self):
        signs = np.random.default_rng(0).choice([-1, 1], size=(1, 4096)).astype(np.float32)
        a = signs.astype(self.dtype)
        h, state = self.op(a, np.zeros_like(a), initial_state=np.ones(1, np.float32))
        np.testing.assert_array_equal(np.asarray(h).astype(np.complex64), signs.cumprod(axis=1))
        assert state == signs.prod()


class MatrixSuite(ScanSuite):
    shared_case = cases.MatrixCase(2, LENGTH, 2, 5, 1, "float32")

    def test_permutations_are_tracked_exactly_for_thousands_of_tokens(self):
        orders = np.random.default_rng(0).permuted(np.tile(np.arange(5), (2048, 1)), axis=1)
        items = np.arange(5, dtype=np.float32)
        A, b = np.eye(5)[orders][None].astype(self.dtype), np.zeros((1, 2048, 5), self.dtype)
        h, _ = self.op(A, b, initial_state=items[None])
        expected = [items := items[order] for order in orders]
        np.testing.assert_array_equal(np.asarray(h[0], np.float32), expected)


class TestDiagonalReference(DiagonalSuite):
    implementation, thorough = "reference", suite.OWN_PROGRAMS


class TestDiagonalAssociativeScan(DiagonalSuite):
    implementation, thorough = "associative_scan", (*suite.OWN_PROGRAMS, "test_signs")


class TestDiagonalChunked(DiagonalSuite):
    implementation, thorough = "chunked", suite.LARGE_SHAPES


class TestDiagonalChunkedBfloat16(DiagonalSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", suite.OWN_PROGRAMS


class TestComplexReference(TestDiagonalReference):
    dtype = "complex64"


class TestComplexAssociativeScan(TestDiagonalAssociativeScan):
    dtype, thorough = "complex64", ("test",)


class TestComplexChunked(TestDiagonalChunkedBfloat16):
    dtype = "complex64"


class TestMatrixReference(MatrixSuite):
    implementation, thorough = "reference", suite.LARGE_SHAPES


class TestMatrixAssociativeScan(MatrixSuite):
    implementation, thorough = "associative_scan", (*suite.OWN_PROGRAMS, "test_permutations")


class TestMatrixReferenceBfloat16(MatrixSuite):
    implementation, dtype, thorough = "reference", "bfloat16", suite.OWN_PROGRAMS


@pytest.mark.parametrize("complex_argument", ["a", "b", "initial_state"])
def test_one_complex_argument_makes_the_results_complex(complex_argument):
    arrays = {"a": np.full((1, 2), 0.5), "b": np.ones((1, 2)), "initial_state": np.ones(1)}
    arrays[complex_argument] = arrays[complex_argument] * 1j
    a, b, first = (x.flat[0] for x in arrays.values())
    h, state = pk.diagonal_scan(**arrays)
    assert h.dtype == state.dtype == np.complex64
    np.testing.assert_allclose(h[0], [a * first + b, a * (a * first + b) + b])


def test_chunks_side_by_side_as_on_an_accelerator(monkeypatch):
    checks = TestComplexChunked()
    prepared = checks.prepare(checks.draw())
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    assert chunked.chunks_for("gpu", LENGTH, 20) > 1

    def op(arrays):
        return chunked.diagonal_scan(arrays["a"], arrays["b"], arrays["initial_state"])

    actual = jax.jit(lambda *given: suite.pullback_by_name(op, *given))(*prepared)
    checks.assert_close(actual, checks.oracle(*prepared))
