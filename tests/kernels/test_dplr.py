"""`dplr`."""

import numpy as np
import pytest

from hybrid_jax.checks import cases
from tests.kernels import suite
from tests.kernels.suite import LENGTH, Suite
from tests.kernels.test_gated_delta_rule import DeltaSuite, head


class LowRankSuite(Suite):
    shared_case = cases.LowRankCase(2, LENGTH, 2, 32, 24, "float32")
    other_shapes = DeltaSuite.other_shapes

    def test_channels_that_forget_beside_channels_that_keep(self):
        arrays = self.draw()
        arrays["g"][..., ::2] *= 1000
        self.check(arrays)

    def test_keys_far_from_unit_norm(self):
        arrays = self.draw()
        arrays["a"] *= 64
        arrays["b"] /= 64
        arrays["k"] *= 100
        self.check(arrays)

    @pytest.mark.parametrize(
        ("keys", "strength"), [("similar", 2), ("swaps", 2), ("repeated", 2), ("repeated", 0.999)]
    )
    def test_state_tracking_regime(self, keys, strength):
        arrays = self.draw(**head(2048, 128, 32))
        # The op does not normalise, so rounding must not leave a key longer than 1.
        key = cases.state_tracking_keys(keys, arrays["k"].shape).astype(self.case.dtype_of("a"))
        key = key.astype(float)
        shrink = 1 - 2.0**-7 * (self.dtype == "bfloat16")
        arrays |= {"a": -key, "b": strength * shrink * key / np.sum(key**2, -1, keepdims=True)}
        arrays["g"][:] = 0
        actual, expected = (
            self.run(arrays, scale=0.3),
            self.oracle(*self.prepare(arrays), scale=0.3),
        )
        self.assert_close(actual, expected, state_tracking=True)


OWN_PROGRAMS = (*suite.OWN_PROGRAMS, "test_state_tracking")


class TestReference(LowRankSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestChunked(LowRankSuite):
    implementation, thorough = "chunked", (*suite.LARGE_SHAPES, *suite.TRANSFORMS)


class TestChunkedBfloat16(LowRankSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", OWN_PROGRAMS
