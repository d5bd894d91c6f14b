"""Each node's Prometheus endpoint. It works without torch, so that an agent can serve it."""
