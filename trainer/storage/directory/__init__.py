"""Storage on a local disk or on NFS."""
