"""Runs a user's own script under stock torchrun, in place of a task. See docs/scripts.md."""
