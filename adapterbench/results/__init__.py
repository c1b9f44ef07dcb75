"""The result format, how it is filled, where it is stored and how it is read again."""
