"""What people read: made from results alone."""
