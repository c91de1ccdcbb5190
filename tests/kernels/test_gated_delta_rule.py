"""The delta rules: with a gate for each head or each channel, and with several factors."""

import numpy as np
import pytest

from hybrid_jax.checks import cases
from hybrid_jax.checks.cases import state_tracking_keys
from tests.kernels import suite
from tests.kernels.suite import LENGTH, Suite


def head(length, key_size, value_size):
    sizes = {"length": length, "key_size": key_size, "value_size": value_size}
    return {"batch": 1, "heads": 1, "group": 1} | sizes


class DeltaSuite(Suite):
    shared_case = cases.DeltaCase(2, LENGTH, 2, 32, 24, "float32", group=2)
    other_shapes = (
        head(1, 8, 8) | {"batch": 4},  # In one row, d_beta is a single sum, which can cancel.
        head(63, 24, 64),
        head(65, 96, 192),
        head(128, 128, 128),
        head(70, 256, 256),
    )

    def test_grouped_value_heads(self):
        self.check(self.draw(length=40, heads=6, group=3, value_size=64))

    @pytest.mark.parametrize(("key_scale", "gate"), [(1.0, -28.0), (1.0, -6.0), (0.01, -0.1)])
    def test_keys_far_from_unit_norm(self, key_scale, gate):
        arrays = self.draw(**head(100, 128, 32))
        arrays["k"] *= key_scale
        arrays["g"][:] = gate
        if arrays["k"].ndim == 5:  # No decay comes between a token's factors.
            arrays["beta"][:, :, 1:] /= np.sum(arrays["k"][:, :, 1:] ** 2, axis=-1).clip(1)
        self.check(arrays, normalize_qk=False, scale=0.3)

    @pytest.mark.parametrize(
        ("keys", "beta"),
        [("similar", 2.0), ("swaps", 2.0), *(("repeated", beta) for beta in (2.0, 1.999, 0.999))],
    )
    def test_state_tracking_regime(self, keys, beta):
        arrays = self.draw(**head(2048 // self.case.sizes.get("R", 1), 128, 32))
        arrays["k"] = state_tracking_keys(keys, arrays["k"].shape)
        arrays["g"][:], arrays["beta"][:] = 0, beta
        actual, expected = self.run(arrays), self.oracle(*self.prepare(arrays))
        self.assert_close(actual, expected, True)

    def test_all_zero_query_and_key(self):
        arrays = self.draw()
        arrays["k"][:, 20] = arrays["q"][:, 70] = 0
        self.check(arrays)


OWN_PROGRAMS = (*suite.OWN_PROGRAMS, "test_grouped", "test_keys_far", "test_state_tracking")


class TestReference(DeltaSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestAssociativeScan(DeltaSuite):
    implementation, thorough = "associative_scan", OWN_PROGRAMS


class TestChunked(DeltaSuite):
    implementation, thorough = "chunked", suite.LARGE_SHAPES[1:]


class TestChunkedBfloat16(DeltaSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", suite.OWN_PROGRAMS


class ChannelGateSuite(DeltaSuite):
    shared_case = cases.ChannelGateCase(2, LENGTH, 2, 32, 24, "float32", group=2)

    def test_channels_that_forget_beside_channels_that_keep(self):
        arrays = self.draw()
        arrays["g"][..., ::2] *= 1000
        self.check(arrays)


class TestChannelGateReference(ChannelGateSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestChannelGateChunked(ChannelGateSuite):
    implementation, thorough = "chunked", (*suite.OWN_PROGRAMS, "test_grouped")


class TestChannelGateChunkedBfloat16(ChannelGateSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", OWN_PROGRAMS


class ProductSuite(DeltaSuite):
    shared_case = cases.ProductCase(2, LENGTH, 2, 32, 24, "float32", group=2)
    other_shapes = tuple(
        shape | {"factors": factors}
        for shape, factors in zip(DeltaSuite.other_shapes, (4, 3, 1, 2, 2), strict=True)
    )


class TestProductReference(ProductSuite):
    implementation, thorough = "reference", OWN_PROGRAMS


class TestProductAssociativeScan(ProductSuite):
    implementation, thorough = "associative_scan", OWN_PROGRAMS


class TestProductChunked(ProductSuite):
    implementation, thorough = "chunked", (*suite.LARGE_SHAPES, *suite.TRANSFORMS, "test_grouped")


class TestProductChunkedBfloat16(ProductSuite):
    implementation, dtype, thorough = "chunked", "bfloat16", OWN_PROGRAMS
