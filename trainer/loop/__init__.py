"""What happens between steps, and how a new group gets to one state."""
