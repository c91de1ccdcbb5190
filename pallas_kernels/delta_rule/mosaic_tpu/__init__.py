"""The gated delta rule as Pallas kernels for TPUs. See docs/tpu.md."""

from pallas_kernels.delta_rule.mosaic_tpu.op import gated_delta_rule

__all__ = ["gated_delta_rule"]
