"""The base against copies of itself with costs of known size."""
