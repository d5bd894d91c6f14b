"""Adds a submission for processes that no scheduler of ours has started."""

import functools
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.errors import FatalError
from trainer.run import admission
from trainer.run.folder import RunFolder, Submission
from trainer.run.liveness import is_here, presence_of, refuse_if_live
from trainer.storage import StorageError, check_storage

SCHEDULER = "standalone"


def admit_standalone(run: RunFolder, config: Config, workers: int) -> Mapping[str, Any]:
    """A refusal is returned, not raised, so that every worker can give it."""
    try:
        check_storage(run.storage)
        previous = run.latest_submission()
        config = admission.resolve(config, run, max(workers, config.resources.most_workers))
        if previous and admission.is_finished(previous, config):
            return {"number": previous.unless_refused().number}
        if previous and not _is_own_earlier_try(previous):
            refuse_if_live(previous)
        submission = admission.admit(
            run, previous, admission.next_record(previous, config, SCHEDULER, Path.cwd())
        )
        submission.set_handle(presence_of(os.getpid()) | {"engine_run": engine_run()})
        return {"number": submission.number}
    except (FatalError, StorageError) as error:
        return {"refusal": str(error)}


def _is_own_earlier_try(previous: Submission) -> bool:
    """Its sign of life may still be fresh, but it is this process's own, or that of this torchrun job."""
    if (handle := previous.handle()) is None:
        return previous.record.scheduler == SCHEDULER
    if "pid" not in handle:
        return False
    return bool(handle["pid"] == os.getpid() if is_here(handle) else handle.get("engine_run") == engine_run())


@functools.cache
def engine_run() -> str:
    """The same for all restarts of one elastic torchrun job."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return uuid.uuid4().hex if run_id == "none" else run_id
