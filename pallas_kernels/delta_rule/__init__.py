"""`gated_delta_rule` and `delta_product`, with a module for each implementation."""
