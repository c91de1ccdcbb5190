"""Step d errs with probability `base_error + growth d / effective_length`."""

import math


def success_probability(
    depth: int, base_error: float, growth: float, effective_length: float
) -> float:
    """That every step is right."""
    slope = _slope(base_error, growth, effective_length)
    return math.prod(max(0.0, 1 - base_error - slope * step) for step in range(1, depth + 1))


def success_bound(depth: float, base_error: float, growth: float, effective_length: float) -> float:
    """An upper bound on `success_probability`, which is close while errors are rare."""
    slope = _slope(base_error, growth, effective_length)
    return math.exp(-depth * base_error - slope * depth * (depth + 1) / 2)


def deterministic_horizon(
    base_error: float, growth: float, effective_length: float, success_level: float = 0.5
) -> float:
    """The depth at which that bound falls to `success_level`, with d² for its d (d + 1).

    It is infinite if no step can go wrong.
    """
    slope = _slope(base_error, growth, effective_length)
    if not 0 < success_level < 1:
        raise ValueError(f"success_level must be above 0 and below 1; got {success_level}.")
    # The paper's root of the quadratic, in a form that also holds without growth.
    budget = -2 * math.log(success_level)
    rate = base_error + math.sqrt(base_error**2 + slope * budget)
    return budget / rate if rate else math.inf


def attention_capacity_bits(heads: int, context_length: int, head_size: int) -> float:
    """log₂ of the paper's bound on the states that attention can track, less its unknown constant.

    The paper calls the factor √head_size an ansatz.
    """
    if not (1 <= heads <= context_length and head_size >= 1):
        raise ValueError(
            f"Need 1 ≤ heads ≤ context_length and head_size ≥ 1; got {heads}, {context_length} "
            f"and {head_size}."
        )
    return heads * math.log2(context_length / heads) * math.sqrt(head_size)


def _slope(base_error: float, growth: float, effective_length: float) -> float:
    if not (0 <= base_error < math.inf and 0 <= growth < math.inf and effective_length > 0):
        raise ValueError(
            "base_error and growth must be finite and at least 0, and effective_length above 0; "
            f"got {base_error}, {growth} and {effective_length}."
        )
    return growth / effective_length
