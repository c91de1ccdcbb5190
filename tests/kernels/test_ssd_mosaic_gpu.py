"""The shared suite on the Hopper kernels of `ssd`, and the paths that its shapes do not reach."""

import numpy as np
import pytest

from pallas_kernels.delta_rule.mosaic_gpu import forward, pieces, roles
from tests.kernels.test_delta_rule_mosaic_gpu import ESSENTIAL, all_but
from tests.kernels.test_state_space import DualSuite, dual


@pytest.mark.mosaic_gpu
class Test_mosaic_gpu(DualSuite):
    implementation, dtype = "mosaic_gpu", "bfloat16"
    thorough = all_but(DualSuite, *ESSENTIAL)

    @pytest.mark.thorough
    @pytest.mark.parametrize(
        "shape", [dual(380, 2, 2, 16, 64), dual(380, 1, 1, 64, 128)], ids=["paired", "single"]
    )
    def test_split_and_replayed_rows(self, monkeypatch, shape):
        """Slow decays carry the state across the pieces' edge, which lies in padding."""
        monkeypatch.setattr(pieces, "count", lambda plan, length: 2)
        monkeypatch.setattr(forward, "_SHORT_ROW", 2)
        arrays = self.draw(**shape)
        arrays["A"][:] = [-0.1, -0.4][: shape["heads"]]
        self.check(arrays, np.repeat([[0, -1, 0]], [180, 20, 180], axis=1).astype(np.int32))

    @pytest.mark.thorough
    def test_pairs_of_heads_read_their_own_group(self):
        self.check(self.draw(**dual(70, 8, 4, 16, 8)))

    @pytest.mark.thorough
    def test_one_interpreted_thread_plays_every_warpgroup(self, monkeypatch):
        monkeypatch.setattr(roles, "interpreter_has_threads", lambda: False)
        self.check(self.draw(**dual(131, 2, 2, 16, 8)))
