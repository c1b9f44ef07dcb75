"""`fit`: peak memory from the configs alone."""
