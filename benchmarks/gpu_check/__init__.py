"""Runs every path that differs on a GPU, on models that it makes. Nothing is downloaded."""
