"""The gated delta rule on Hopper GPUs, and with it `ssd`. docs/hopper.md describes the design."""

from pallas_kernels.delta_rule.mosaic_gpu.op import gated_delta_rule

__all__ = ["gated_delta_rule"]
