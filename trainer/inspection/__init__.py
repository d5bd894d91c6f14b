"""What the trainer finds out about a task by looking at its objects and its code."""
