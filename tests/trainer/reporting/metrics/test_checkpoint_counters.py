import contextlib
import threading
from pathlib import Path

import torch

from tests.support.runs import wait_until
from tests.support.written_runs import new_submission
from trainer.checkpoint.upload import Destination, Upload
from trainer.run.catalog import Catalog, Manifest
from trainer.run.journal import EventLog
from trainer.run.records import Ledger
from trainer.storage.publisher import Publisher

DRAFT = Manifest(
    generation=1, step=5, serial=0, time=0, permanent=False, best={}, validation={}, identity={}, objects=()
)


def test_a_held_up_save_is_one_failure_and_then_a_checkpoint_with_its_ledger(tmp_path):
    run, ledger = new_submission(tmp_path).run, Ledger(step=5, seconds={"compute": 0.1})
    (obstacle := Path(run.url, "checkpoints")).touch()
    with contextlib.closing(Publisher(run.storage)) as publisher:
        destination = Destination(run, Catalog(run.storage), EventLog(publisher), keep=1)
        upload = Upload(
            destination,
            DRAFT.with_ledger(ledger),
            {"shard-00000": torch.zeros(64, dtype=torch.uint8)},
            position=0,
            uploaders=1,
            before_commit=publisher.flush,
            superseded=threading.Event(),
        )
        wait_until(lambda: upload.error, "the storage error")
        obstacle.unlink()
        wait_until(lambda: upload.done, "the commit")
    counters = destination.counters
    assert (counters.checkpoint_failures, counters.checkpoints, counters.checkpoint_bytes) == (1, 1, 64)
    assert Catalog(run.storage).newest().ledger == ledger
