"""How the state is spread over workers: whole on each, or in shards."""
