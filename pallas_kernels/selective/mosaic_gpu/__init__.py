"""`selective_scan` on Hopper GPUs. docs/hopper_selective_scan.md describes the design."""

from pallas_kernels.selective.mosaic_gpu.op import selective_scan

__all__ = ["selective_scan"]
