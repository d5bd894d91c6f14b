"""What is done once, by all workers together, and kept for later runs: indexing and tokenising."""
