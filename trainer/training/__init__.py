"""One update and one validation, and the state that they change."""
