"""Trains the runs of one architecture on one task, as an ensemble."""
