"""`new`: writes an experiment folder."""
