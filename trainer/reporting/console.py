"""The line that rank 0 prints for a row of the history."""

from collections.abc import Mapping

from trainer.run.journal import Row
from trainer.run.records import Progress


def training_line(row: Row, progress: Progress) -> str:
    rate = {"lr": max(row["lr"].values())} if row["lr"] else {}
    shown = {**row["terms"], **rate, "grad norm": row["grad_norm"]}
    return f"step {row['step']}/{progress.total_steps}  {_columns(shown)}  {'  '.join(progress.speeds())}"


def validation_line(row: Row) -> str:
    return f"step {row['step']}  validation  {_columns(row['scores'])}"


def _columns(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())
