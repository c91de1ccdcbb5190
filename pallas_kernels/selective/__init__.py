"""`selective_scan`: the recurrence of Mamba, with a decay for each channel and state."""
