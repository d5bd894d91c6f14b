"""Runs that were started with `trainer.fit` or `torchrun -m trainer`. They can be watched and cancelled."""

from typing import Any

from launcher.schedulers.base import JobState, Launch, Scheduler
from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.run.liveness import ask_folder


class StandaloneScheduler(Scheduler):
    refusal = "A standalone run is started with `torchrun -m trainer SPEC` or `trainer.fit`, not submitted."

    def render(self, launch: Launch) -> str:
        raise ConfigError(self.refusal)

    def check(self, launch: Launch) -> None:
        raise ConfigError(self.refusal)

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        raise ConfigError(self.refusal)

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        return ask_folder(submission, handle)

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Rank 0 watches the folder for the request."""
