"""How runs are trained, and how they are placed on devices."""

import dataclasses
import math
from typing import Literal

from hybrid_jax.options import (
    ConfigError,
    Count,
    Natural,
    NonNegative,
    Options,
    Positive,
    Share,
    added,
)

Schedule = Literal["constant", "cosine", "linear", "trapezoid"]

_TRAPEZOID_DECAY_SHARE = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Options):
    """The budget and recipe that every model of a sweep gets. The optimiser is AdamW.

    Attributes:
      steps: the most that a run takes.
      batch_size: examples in a step, for each run.
      warmup_steps: the learning rate rises linearly over these.
      clip_norm: the limit on each run's gradient norm.
      adam_b2: the decay of Adam's second moment.
      eval_every: steps between validations. Only these advance or stop a run.
      advance_accuracy: the validation accuracy that ends a stage early; `None` for never.
      stage_deadlines: the share of `steps` by which each stage but the last must end. By
        default they are evenly spaced, and leave the last stage a quarter of the steps.
      stop_accuracy: the validation accuracy that ends the last stage; `None` for never.
      validation_examples: drawn afresh for each validation.
      test_examples: for each test difficulty.
      checkpoint_every: steps between checkpoints. It does not affect results.
      start: the first weights. `construction` takes those of `theory.construct`, in float32.
      start_noise: the deviation of the normal noise that each seed adds to every one of those.
    """

    steps: Count = 2000
    batch_size: Count = 32
    warmup_steps: Natural = 50
    clip_norm: Positive = 1.0
    adam_b2: Share = 0.99
    eval_every: Count = 50
    advance_accuracy: Share | None = 0.95
    stage_deadlines: tuple[Share, ...] | None = None
    stop_accuracy: Share | None = 0.995
    validation_examples: Count = 256
    test_examples: Count = 512
    checkpoint_every: Count = 500
    start: Literal["random", "construction"] = added("random")
    start_noise: NonNegative = added(0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adam_b2 == 1:
            raise ConfigError("TrainConfig.adam_b2 must be below 1.")
        if self.stage_deadlines and sorted(self.stage_deadlines) != list(self.stage_deadlines):
            raise ConfigError(f"stage_deadlines must not decrease; got {self.stage_deadlines}.")

    def stage_due(self, step: int, stages: int) -> int:
        """The earliest stage at which a run may continue from a validation at `step`."""
        if step + self.eval_every >= self.steps:
            return stages - 1
        shares = self.stage_deadlines or [0.75 * n / (stages - 1) for n in range(1, stages)]
        return sum(step >= round(share * self.steps) for share in shares)

    def rate_factor(self, schedule: Schedule, step: int) -> float:
        """The share of the peak learning rate in force at `step`, counted from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        left = (self.steps - step) / (self.steps - self.warmup_steps)
        return {
            "constant": 1.0,
            "cosine": math.sin(left * math.pi / 2) ** 2,
            "linear": left,
            "trapezoid": min(1.0, left / _TRAPEZOID_DECAY_SHARE),
        }[schedule]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Options):
    """Where runs go. This changes results by rounding alone.

    Attributes:
      ensemble: devices that each take a share of the runs. By default, as many as help.
      data: devices that share each run's batch. By default, those left over.
      fsdp: devices that share the batch too, and each store a part of the parameters.
      sequence: devices that each take a stretch of every row.
      tensor: devices that share each layer's projections and heads.
      memory_gb: each device's budget. An ensemble that needs more is split. By default, most
        of what the device has.
    """

    ensemble: Count | None = None
    data: Count | None = None
    fsdp: Count = 1
    sequence: Count = 1
    tensor: Count = 1
    memory_gb: Positive | None = None
