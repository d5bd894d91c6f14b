"""The blocks that a node keeps on its disk, and fetching them ahead of their use."""
