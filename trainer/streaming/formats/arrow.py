"""pyarrow, which comes with the `streaming` extra."""

from typing import Any

from trainer.errors import extra


def pyarrow() -> Any:
    """Imported on first use: plain JSON Lines, tar and token files do without it."""
    with extra("streaming"):
        import pyarrow
        import pyarrow.parquet
    return pyarrow
