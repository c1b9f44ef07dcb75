"""Checks the product's promises on a real clock. `python -m benchmarks` lists the benchmarks."""
