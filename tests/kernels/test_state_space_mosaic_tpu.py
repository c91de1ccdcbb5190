"""The shared suite on the TPU kernels of `ssd` and `selective_scan`."""

import numpy as np
import pytest

from hybrid_jax.checks import accuracy
from tests.kernels.suite import both_passes
from tests.kernels.test_state_space import OWN_PROGRAMS, DualSuite, SelectiveSuite, dual


@pytest.mark.mosaic_tpu
class TestDual_mosaic_tpu(DualSuite):
    implementation, dtype, thorough = "mosaic_tpu", "bfloat16", OWN_PROGRAMS

    @pytest.mark.thorough
    @pytest.mark.parametrize(("group", "head_size"), [(4, 64), (4, 20), (6, 32)])
    def test_several_groups_whose_heads_share_the_lanes(self, group, head_size):
        self.check(self.draw(**dual(130, 2 * group, group, 16, head_size)))


@pytest.mark.mosaic_tpu
class TestSelective_mosaic_tpu(SelectiveSuite):
    implementation, thorough = "mosaic_tpu", OWN_PROGRAMS

    @pytest.mark.thorough
    @pytest.mark.parametrize(("x", "dt"), [("bfloat16", "float16"), ("float16", "bfloat16")])
    def test_16_bit_inputs_round_only_their_own_results(self, x, dt):
        arrays, (d_y, d_state) = self.prepare(self.draw(batch=1))
        arrays |= {"x": arrays["x"].astype(x), "dt": arrays["dt"].astype(dt)}
        cotangents = d_y.astype(x), d_state
        actual = both_passes(self.op, arrays, cotangents, None, ())
        for name, expected in self.oracle(arrays, cotangents).items():
            dtype = {"o": x, "d_x": x, "d_dt": dt}.get(name, "float32")
            assert actual[name].dtype == np.dtype(dtype), name
            assert accuracy.relative_error(actual[name], expected) <= accuracy.limit(name, dtype)
