"""The result format, its migrations, and the worker's messages."""
