"""One W&B run for the whole life of ours.

W&B's client buffers rows, and loses them if it is killed. So only an orderly end counts them as sent.
"""

import os
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import wandb

from trainer.config.model import Wandb
from trainer.config.values import is_url
from trainer.run.folder import Submission, read_record
from trainer.run.journal import Row
from trainer.run.records import Record
from trainer.sinks.base import position, scalars, settings_of

_KEY = "wandb.json"


class Sent(Record):
    id: str
    up_to: tuple[int, str] = (-1, "")
    folders: tuple[str, ...] = ()
    """The client's folders that hold those rows."""


class WandbSink:
    def __init__(self, submission: Submission) -> None:
        self._storage, config = submission.run.storage, submission.task_config
        settings = config.logging.wandb or Wandb()
        fresh = Sent(id=uuid.uuid4().hex[:16])
        self._storage.create(_KEY, fresh.encode())
        self._sent = read_record(self._storage, _KEY, Sent) or fresh
        # In the run's folder if that is a directory, so that offline files outlast the node.
        home = Path(os.environ.get("WANDB_DIR") or ("." if is_url(self._storage.url) else self._storage.url))
        for folder in home.glob(f"wandb/offline-run-*-{self._sent.id}"):
            # W&B names a folder by the second, and would take this one over.
            time.sleep(min(max(folder.stat().st_mtime + 1 - time.time(), 0), 1))
            if folder.name not in self._sent.folders:
                shutil.rmtree(folder, ignore_errors=True)  # Cut short, and its rows are written again below.
        self._run = wandb.init(
            id=self._sent.id,
            resume="allow",
            name=config.name,
            project=settings.project,
            entity=settings.entity,
            config=settings_of(submission),
            group=trial.sweep if (trial := submission.record.trial) else None,
            dir=str(home),
            # What it would gather by itself describes this helper process, not the training.
            settings=wandb.Settings(console="off", quiet=True, x_disable_stats=True, x_disable_meta=True),
        )
        # W&B's own step must rise with every row, and one of our steps may have two.
        self._run.define_metric("*", step_metric="step")
        if not self._run.offline and not self._run.resumed:
            # Whatever was sent went elsewhere: into offline files, or to another project.
            self._sent = self._sent.replace(up_to=fresh.up_to)
        # Online, the server knows how far a killed predecessor got.
        received = self._run.summary.get("step")  # type: ignore[no-untyped-call]
        self._up_to = max(self._sent.up_to, (received if isinstance(received, int) else -1, "train"))

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if position(row) > self._up_to:
                self._run.log({"step": row["step"], **scalars(row)})
                self._up_to = position(row)

    def close(self) -> None:
        folders = (*self._sent.folders, Path(self._run.dir).parent.name)
        self._run.finish()
        self._storage.write(_KEY, self._sent.replace(up_to=self._up_to, folders=folders).encode())
