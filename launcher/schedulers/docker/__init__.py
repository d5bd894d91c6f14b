"""Docker: one container per node. Only `engine` imports the client."""
