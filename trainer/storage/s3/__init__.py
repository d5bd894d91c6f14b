"""Storage in a bucket. Only this package imports boto3, which is slow, so it is loaded on demand."""
