"""Runs that were started with `trainer.fit` or `torchrun -m trainer`. They can be watched and cancelled."""

from typing import Any

from launcher.schedulers.base import JobState, Launch, Scheduler
from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.run.presence import is_present

_REFUSAL = "A standalone run is started with `torchrun -m trainer SPEC` or `trainer.fit`, not submitted."


class StandaloneScheduler(Scheduler):
    def render(self, launch: Launch) -> str:
        raise ConfigError(_REFUSAL)

    def check(self, launch: Launch) -> None:
        raise ConfigError(_REFUSAL)

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        raise ConfigError(_REFUSAL)

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        return JobState(alive=is_present(handle))

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Rank 0 watches the folder for the request."""
