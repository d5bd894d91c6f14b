"""Where a run's time goes, and how fast it is."""
