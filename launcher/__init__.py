"""The command line, the spec and the schedulers. Nothing here imports torch."""
