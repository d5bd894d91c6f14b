"""How a node's processes end, and when they are started again."""
