"""A worker as a process: its imports, seeds and signals, and what its supervisor sees of it."""
