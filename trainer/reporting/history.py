"""The run's history: what its rows hold, and how none is lost with the worker that writes them."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from trainer.data.plan import DataPlan
from trainer.distributed.group import Group
from trainer.run.journal import Journal, Row, history_folder
from trainer.run.records import Progress
from trainer.storage.publisher import Publisher
from trainer.training.state import TrainState


class History:
    """Rank 0 writes. Every worker remembers the rows that are not written yet, so that any can take over."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._journal: Journal | None = None
        self._recent: deque[Row] = deque()

    def attach(self, group: Group, unwritten: Sequence[Row]) -> None:
        self._journal = (
            Journal(self._publisher, history_folder(group.generation)) if group.rank == 0 else None
        )
        self._recent.clear()
        for row in unwritten:
            self.add(row)

    def add(self, row: Row) -> None:
        self._recent.append(row)
        if self._journal:
            self._journal.append(row)

    def unwritten_rows(self) -> list[Row]:
        """The rows that would be lost if rank 0 died now."""
        return list(self._recent)

    @property
    def unwritten_count(self) -> int:
        return self._journal.unwritten if self._journal else 0

    def forget_all_but(self, unwritten: int) -> None:
        while len(self._recent) > unwritten:
            self._recent.popleft()


def training_row(state: TrainState, plan: DataPlan, progress: Progress, grad_norm: float) -> Row:
    """Closes the window over which the loss terms are averaged."""
    row: Row = {
        "kind": "train",
        **_position(state.step, plan),
        "terms": state.board.close_window(),
        "moving_averages": state.board.moving_averages(),
        "lr": {label: float(rate) for label, rate in state.rates().items()},
        "grad_norm": grad_norm,
        "samples_per_second": progress.samples_per_second,
        "world_size": progress.world_size,
    }
    row |= progress.model_dump(include={"tokens_per_second", "mfu"}, exclude_none=True)
    if state.scaler.enabled:
        row |= {"loss_scale": state.scaler.factor, "skipped_updates": state.board.skipped_updates}
    return row


def validation_row(step: int, plan: DataPlan, scores: Mapping[str, float]) -> Row:
    return {"kind": "validation", **_position(step, plan), "scores": scores}


def _position(step: int, plan: DataPlan) -> Row:
    samples = plan.samples_after(step)
    return {"step": step, "samples": samples, "epoch": float(plan.epochs_after(step)), "time": time.time()}
