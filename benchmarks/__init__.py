"""Shows the targets for precision and speed. docs/performance.md has the commands."""
