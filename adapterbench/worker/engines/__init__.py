"""What runs an arm. The scheduler sees only a `Turns`, whatever engine is behind it."""
