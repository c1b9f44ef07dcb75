"""`check`: finds what is wrong with experiments, without running them."""
