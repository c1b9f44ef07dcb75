"""The settings: their types, the layers that they are merged from, and the server options."""
