"""Turns the code beside a spec into an archive in the run's folder. docs/code.md has the rules."""
