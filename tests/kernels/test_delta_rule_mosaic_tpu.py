"""The shared suite on the delta rules' TPU kernels."""

import pytest

from tests.kernels.test_gated_delta_rule import OWN_PROGRAMS, DeltaSuite, ProductSuite


@pytest.mark.mosaic_tpu
class Test_mosaic_tpu(DeltaSuite):
    implementation, dtype, thorough = "mosaic_tpu", "bfloat16", OWN_PROGRAMS


@pytest.mark.mosaic_tpu
class TestProduct_mosaic_tpu(ProductSuite):
    """The kernels are those above, so by default one test checks the interleaving."""

    implementation, dtype = "mosaic_tpu", "bfloat16"
    thorough = tuple(
        name
        for name in dir(ProductSuite)
        if name.startswith("test_") and name != "test_values_and_every_gradient"
    )
