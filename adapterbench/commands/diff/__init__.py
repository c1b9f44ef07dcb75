"""`diff`: what changed between two sets of stored results."""
