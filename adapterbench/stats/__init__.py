"""Samples become estimates, intervals and verdicts. Pure functions, with no clock and no torch."""
