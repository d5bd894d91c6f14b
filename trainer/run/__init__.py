"""The run's folder: what is in it, and how it is written and read. Nothing here imports torch."""
