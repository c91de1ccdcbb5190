"""Opens stored models in the one stack."""
