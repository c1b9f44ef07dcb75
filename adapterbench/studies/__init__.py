"""The workers' side of `explain` and `serving`."""
