"""`matrix_scan`: a recurrence with a dense transition for each token."""
