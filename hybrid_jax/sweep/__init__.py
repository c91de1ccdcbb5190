"""Grids of runs, and the folders that hold their results."""
