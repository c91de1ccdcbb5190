"""The depth at which step-by-step answers stop being right (Guo, Wu and Yiu, 2026)."""

from hybrid_jax.horizon.fitting import Fit, fit
from hybrid_jax.horizon.formulas import (
    attention_capacity_bits,
    deterministic_horizon,
    success_bound,
    success_probability,
)
from hybrid_jax.horizon.grading import Grade, grade
from hybrid_jax.horizon.parsing import parse_answer
from hybrid_jax.horizon.prompts import prompt_text

__all__ = [
    "Fit",
    "Grade",
    "attention_capacity_bits",
    "deterministic_horizon",
    "fit",
    "grade",
    "parse_answer",
    "prompt_text",
    "success_bound",
    "success_probability",
]
