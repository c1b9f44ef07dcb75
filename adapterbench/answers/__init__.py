"""Marks the answers of models, scores them, and holds the scores to the user's limits."""
