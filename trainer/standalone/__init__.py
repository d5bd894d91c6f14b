"""Training where someone else owns the processes: a Python program, torchrun or Ray Train."""
