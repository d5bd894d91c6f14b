"""Setting up a worker's CPU or GPU."""
