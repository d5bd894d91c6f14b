"""What wraps the trainer on a node."""
