"""One W&B run for the whole life of ours. The run's folder has its id, and how far it has been sent."""

import uuid
from collections.abc import Sequence

import wandb

from trainer.config.model import Wandb
from trainer.run.folder import Submission, read_record
from trainer.run.journal import Row
from trainer.run.records import Record
from trainer.sinks.base import position, scalars

_KEY = "wandb.json"


class Sent(Record):
    id: str
    up_to: tuple[int, str] = (-1, "")


class WandbSink:
    def __init__(self, submission: Submission) -> None:
        self._storage, config = submission.run.storage, submission.config
        settings = config.logging.wandb or Wandb()
        fresh = Sent(id=uuid.uuid4().hex[:16])
        self._storage.create(_KEY, fresh.encode())
        self._sent = read_record(self._storage, _KEY, Sent) or fresh
        self._run = wandb.init(
            id=self._sent.id,
            resume="allow",
            name=config.name,
            project=settings.project,
            entity=settings.entity,
            config={key: value for key, value in submission.record.spec.items() if key != "env"},
            # Offline files must outlast the node.
            dir=None if "://" in self._storage.url else self._storage.url,
            # What it would gather by itself describes this helper process, not the training.
            settings=wandb.Settings(console="off", quiet=True, x_disable_stats=True, x_disable_meta=True),
        )
        # W&B's own step must rise with every row, and one of our steps may have two.
        self._run.define_metric("*", step_metric="step")

    def write(self, rows: Sequence[Row]) -> None:
        unsent = [row for row in rows if position(row) > self._sent.up_to]
        for row in unsent:
            self._run.log({"step": row["step"], **scalars(row)})
        if unsent:
            self._sent = self._sent.replace(up_to=position(unsent[-1]))
            self._storage.write(_KEY, self._sent.encode())

    def close(self) -> None:
        self._run.finish()
