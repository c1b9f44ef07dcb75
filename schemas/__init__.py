"""Writes the JSON Schemas and docs/reference/. Start at `generate.py`."""
