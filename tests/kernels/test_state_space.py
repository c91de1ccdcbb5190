"""`ssd` and `selective_scan`."""

import numpy as np
import pytest

from hybrid_jax.checks import cases
from tests.kernels import suite
from tests.kernels.suite import LENGTH, Suite


class StateSpaceSuite(Suite):
    def set_gate(self, arrays, where, gate):
        if gate == 0:
            arrays["A"][:] = 0
        else:  # A step cannot be infinite. Its inputs shrink, so that they hide no other token's.
            arrays["A"][:] = arrays["A"].clip(-2, -1)
            arrays["dt"][where] = step = min(-gate, 2.0**40)
            arrays["x"][where] /= step

    def test_rate_of_minus_infinity(self):
        arrays = self.draw()
        ids = np.repeat([[0, -1, 0]], [70, 10, LENGTH - 80], axis=1).repeat(2, axis=0)
        arrays["A"][0] = -1e20
        expected = self.oracle(*self.prepare(arrays), segment_ids=ids)
        arrays["A"][0] = -np.inf
        self.assert_close(self.run(arrays, ids.astype(np.int32)), expected)

    def test_steps_of_zero(self):
        arrays = self.draw()
        arrays["dt"][:, 30:90] = 0
        self.check(arrays)

    @pytest.mark.parametrize("rate", [0.0, -1e-3])
    def test_one_token_repeated_for_thousands(self, rate):
        arrays = self.draw(**self.long_row)
        arrays["A"][:] = rate
        for name in ("x", "dt", "B"):
            arrays[name][:] = arrays[name][:, :1]
        actual, expected = self.run(arrays), self.oracle(*self.prepare(arrays))
        self.assert_close(actual, expected, state_tracking=True)


def dual(length, heads, group, state_size, head_size):
    sizes = {"heads": heads, "group": group, "key_size": state_size, "value_size": head_size}
    return {"batch": 1, "length": length} | sizes


class DualSuite(StateSpaceSuite):
    shared_case = cases.DualCase(2, LENGTH, 2, 32, 24, "float32", group=2)
    other_shapes = (
        dual(1, 1, 1, 1, 4),
        dual(63, 6, 3, 8, 24),
        dual(65, 2, 1, 96, 192),
        dual(128, 8, 8, 128, 64),
        dual(70, 1, 1, 256, 256),
    )
    long_row = dual(2048, 1, 1, 32, 32)


def selective(length, channels, state_size):
    return {"batch": 1, "length": length, "heads": channels, "key_size": state_size}


class SelectiveSuite(StateSpaceSuite):
    shared_case = cases.SelectiveCase(2, LENGTH, 24, 8, 1, "float32")
    other_shapes = (
        selective(1, 4, 1),
        selective(63, 8, 1),
        selective(65, 200, 16),
        selective(128, 96, 5),
        selective(70, 24, 64),
    )
    long_row = selective(2048, 8, 4)


OWN_PROGRAMS = (*suite.OWN_PROGRAMS, "test_one_token_repeated")


class TestDualReference(DualSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestDualAssociativeScan(DualSuite):
    implementation, thorough = "associative_scan", OWN_PROGRAMS


class TestDualChunked(DualSuite):
    implementation, thorough = "chunked", suite.LARGE_SHAPES


class TestDualChunkedBfloat16(DualSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", OWN_PROGRAMS


class TestSelectiveReference(SelectiveSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestSelectiveAssociativeScan(SelectiveSuite):
    implementation, thorough = "associative_scan", OWN_PROGRAMS


class TestSelectiveChunked(SelectiveSuite):
    implementation, thorough = "chunked", suite.LARGE_SHAPES


class TestSelectiveChunkedBfloat16(SelectiveSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", OWN_PROGRAMS
