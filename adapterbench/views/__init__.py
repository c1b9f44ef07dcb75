"""Everything that people read. It is made from results alone."""
