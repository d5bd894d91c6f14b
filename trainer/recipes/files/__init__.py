"""Reads folders and manifests as people save them, and names the file when one is bad."""
