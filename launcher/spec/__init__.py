"""A spec: its keys, its JSON Schema, and the one that `launcher init` writes."""
