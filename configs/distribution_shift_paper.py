"""Trained on other shares of bits than the test's 0.2, with 12 layers. It needs an accelerator."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, tasks


def get_config() -> SweepConfig:
    variants = tuple(
        tasks.DecodingRecall(bit_share=share, test_bit_share=0.2, alias=f"bits_{100 * share:.0f}")
        for share in (0.05, 0.1, 0.3, 0.5, 0.8, 0.9)
    )
    return dataclasses.replace(load_config("length_shift_paper"), tasks=variants)
