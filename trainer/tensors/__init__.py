"""Nested tensors: as bytes for a checkpoint or a peer, and as batches for a device."""
