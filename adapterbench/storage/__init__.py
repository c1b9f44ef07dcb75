"""Where results are kept, where they came from, and whether they are current and comparable."""
