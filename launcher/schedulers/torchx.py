"""Runs that were started with `torchx run`. They can be watched and cancelled through their folder."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from components.torchx_node import NODES_FOLDER
from launcher.schedulers.base import JobState, Launch, Scheduler
from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.run.presence import is_present
from trainer.storage import MissingObject

_REFUSAL = (
    "TorchX has its own command: torchx run -s SCHEDULER launcher.train --spec SPEC "
    "(after pip install 'elastic-launcher[torchx]')"
)


class TorchXScheduler(Scheduler):
    def render(self, launch: Launch) -> str:
        raise ConfigError(_REFUSAL)

    def check(self, launch: Launch) -> None:
        raise ConfigError(_REFUSAL)

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        raise ConfigError(_REFUSAL)

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        if any(map(is_present, _signs_of_life(submission))):
            return JobState(alive=True)
        return JobState(alive=False, reason=f"no replica of {handle['app']} is running")

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """The agents watch the folder for the request."""


def _signs_of_life(submission: Submission) -> Iterator[dict[str, Any]]:
    for entry in submission.storage.list(NODES_FOLDER):
        with contextlib.suppress(MissingObject, ValueError):
            yield json.loads(submission.storage.read(entry.key))
