"""Rounds lengths up to a few values, so that few programs compile."""


def bucket(length: int) -> int:
    """Adds less than 32, or less than a quarter."""
    return length + -length % max(32, (1 << (length - 1).bit_length()) // 8)
