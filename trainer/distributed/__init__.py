"""A group of workers, and the collectives that it sums and votes with."""
