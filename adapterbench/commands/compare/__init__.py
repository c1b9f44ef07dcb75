"""Several adapters of one base, in one lockstep."""
