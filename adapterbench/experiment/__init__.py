"""Turns a folder into a validated `Experiment`. Nothing here imports torch."""
