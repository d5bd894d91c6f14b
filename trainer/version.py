"""The version of elastic-launcher that this process runs."""


def own_version() -> str | None:
    """None for a source tree that was never installed."""
    from importlib import metadata  # Slow to import, and most commands do without it.

    try:
        return metadata.version("elastic-launcher")
    except metadata.PackageNotFoundError:
        return None
