"""The process that loads models and measures them. It imports torch, and the parent does not."""
