"""Kubernetes: one elastic Indexed Job per submission. Only `api` imports the client."""
