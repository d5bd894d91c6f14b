"""A worker process, which an agent forks for each GPU."""
