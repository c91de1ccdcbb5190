"""The shared suite on the delta rules' Hopper kernels."""

import dataclasses

import pytest

from tests.kernels.test_gated_delta_rule import DeltaSuite, ProductSuite

# The interpreter takes seconds for each call, so the default run has room for few tests.
ESSENTIAL = ("test_values", "test_huge_gates", "test_packed_documents", "test_padding")


def all_but(suite, *prefixes):
    return tuple(x for x in dir(suite) if x.startswith("test_") and not x.startswith(prefixes))


def one_head(case):
    """The interpreter takes its time over each head."""
    return dataclasses.replace(case, heads=1, group=1)


@pytest.mark.mosaic_gpu
class Test_mosaic_gpu(DeltaSuite):
    implementation, dtype = "mosaic_gpu", "bfloat16"
    shared_case = one_head(DeltaSuite.shared_case)
    thorough = (
        *all_but(DeltaSuite, *ESSENTIAL, "test_state_tracking"),
        *(f"test_state_tracking_regime[{keys}" for keys in ("similar", "repeated")),
    )


@pytest.mark.mosaic_gpu
class TestProduct_mosaic_gpu(ProductSuite):
    implementation, dtype = "mosaic_gpu", "bfloat16"
    shared_case = one_head(ProductSuite.shared_case)
    thorough = all_but(ProductSuite, "test_values")
