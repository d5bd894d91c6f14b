"""Runs that were started with `torchx run`. They can be watched and cancelled through their folder."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from components.torchx_node import NODES_FOLDER
from launcher.schedulers.base import JobState
from launcher.schedulers.standalone import StandaloneScheduler
from trainer.run.folder import Submission
from trainer.run.liveness import is_present
from trainer.storage import MissingObject


class TorchXScheduler(StandaloneScheduler):
    refusal = (
        "TorchX has its own command: torchx run -s SCHEDULER launcher.train --spec SPEC. "
        "It needs the `torchx` extra. In a checkout: pip install '.[torchx]'"
    )

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        if any(map(is_present, _signs_of_life(submission))):
            return JobState(alive=True)
        return JobState(alive=False, reason=f"no replica of {handle['app']} is running")


def _signs_of_life(submission: Submission) -> Iterator[dict[str, Any]]:
    for entry in submission.storage.list(NODES_FOLDER):
        with contextlib.suppress(MissingObject, ValueError):
            yield json.loads(submission.storage.read(entry.key))
