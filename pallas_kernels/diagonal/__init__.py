"""`diagonal_scan`: an elementwise recurrence, with signed or complex gates."""
