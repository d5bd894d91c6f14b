"""Submitting runs, finding them, and telling their state."""
