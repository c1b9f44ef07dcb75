"""Measurements become figures and warnings."""
