"""Where a run's time goes, and each node's Prometheus endpoint. Nothing here imports torch."""
