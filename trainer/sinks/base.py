"""What a sink is, and the numbers that a history row has for one."""

from collections.abc import Sequence
from typing import Any, Protocol

from trainer.run.folder import Submission
from trainer.run.journal import Row

_SINGLE = (
    "grad_norm",
    "loss_scale",
    "skipped_updates",
    "samples_per_second",
    "tokens_per_second",
    "mfu",
    "world_size",
    "epoch",
)


class Sink(Protocol):
    def write(self, rows: Sequence[Row]) -> None:
        """Takes the rows in order, each once. The first call has the whole history so far."""

    def close(self) -> None: ...


def settings_of(submission: Submission) -> dict[str, Any]:
    """Without `env`, which may hold a secret that does not look like one."""
    return {key: value for key, value in submission.record.spec.items() if key != "env"}


def position(row: Row) -> tuple[int, str]:
    """Sorts a step's `train` row before its `validation` row."""
    return row["step"], row["kind"]


def scalars(row: Row) -> dict[str, float]:
    groups = {"train": row.get("terms", {}), "lr": row.get("lr", {}), "validation": row.get("scores", {})}
    if row["kind"] == "train":
        groups["run"] = {name: row.get(name) for name in _SINGLE}
    return {
        f"{group}/{name}": value
        for group, values in groups.items()
        for name, value in values.items()
        if value is not None
    }
