"""Stored results side by side: diffs and leaderboards."""
