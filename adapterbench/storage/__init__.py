"""Where results are kept, and what says where they came from."""
