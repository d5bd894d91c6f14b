"""What commands do to a run that exists."""
