"""`selective_scan` as Pallas kernels for TPUs. See docs/tpu.md."""

from pallas_kernels.selective.mosaic_tpu.op import selective_scan

__all__ = ["selective_scan"]
