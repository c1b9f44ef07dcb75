"""Turns measurements into figures and warnings."""
