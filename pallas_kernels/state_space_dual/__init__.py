"""`ssd`: the recurrence of Mamba-2, with one decay for each head."""
