"""The recipes' datasets, and how they crop, flip and tokenise."""
