"""Finding files in a folder or a bucket, and reading ranges of them."""
