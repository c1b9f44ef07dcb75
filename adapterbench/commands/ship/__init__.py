"""The forms in which one adapter can be deployed, side by side."""
