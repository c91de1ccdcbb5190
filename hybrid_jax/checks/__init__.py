"""Checks and times kernels, for `hybrid-jax doctor`, the benchmark and the tests.

The benchmark imports some of this in its peers' environments. So `accuracy`, `cases` and `timing`
need only NumPy and Python 3.11, and `passes` only JAX besides.
"""
