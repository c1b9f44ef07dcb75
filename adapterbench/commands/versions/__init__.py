"""`versions`: two copies of PEFT in one lockstep."""
