"""Checkpoints: safetensors shards, then a manifest. `catalog` imports without torch."""
