"""`check`: finds what is wrong with experiments, without running them.

Start with `Checker.check` in `checker.py`. `freshness.py` adds the warnings about stored results.
"""
