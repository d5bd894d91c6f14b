"""What a scheduler does: it starts one agent per node, and says whether they are still there.

All else that a command needs comes from the run's folder.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from launcher.spec.model import Spec
from trainer.config.section import Section
from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.run.liveness import JobState as JobState


@dataclass(frozen=True)
class Launch:
    """A submission that is about to be made."""

    spec: Spec
    workdir: Path
    number: int
    attached: bool = False
    """Whether the submitting command stays to watch."""

    def agent_arguments(self) -> list[str]:
        """What follows the Python executable to start a node."""
        return ["-P", "-m", "components.agent", self.spec.run_url, str(self.number)]

    def environment(self) -> dict[str, str]:
        """What an agent needs to find the run. `spec.secrets()` must reach it too, but never in a request."""
        return self.spec.s3.environment()


@dataclass(frozen=True)
class Finding:
    """One line of `launcher doctor`."""

    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""


class Scheduler(ABC):
    section: type[Section] | None = None
    """A plug-in's own keys. A spec has them under its name, and `launch.spec.section(kind)` reads them."""
    foreground = False
    """Whether submit waits by default, and signals to a waiting submit stop the run."""
    sees_workdir = False
    """Whether nodes find the spec's folder at its own path, so that data in it need not be frozen."""
    sweep_slot = (0, 1)
    """Which of how many runs at a time it submits. One that hands out GPUs itself takes its `share_of`."""
    kept_notes: list[str] | None = None
    """If it is a list, `tell_user` adds to it, and prints nothing."""

    def tell_user(self, text: str, *, warning: bool = True) -> None:
        if self.kept_notes is None:
            print(text, file=sys.stderr if warning else sys.stdout)
        else:
            self.kept_notes.append(text.strip())

    def share_of(self, gpus: Sequence[str]) -> list[str]:
        index, count = self.sweep_slot
        each = len(gpus) // count
        return list(gpus[index * each : (index + 1) * each])

    def local_gpus(self) -> list[str] | None:
        """The GPUs that `gpus: auto` shares out among the nodes. None if they run on other machines."""
        return None

    def check(self, launch: Launch) -> None:  # noqa: B027
        """Raises `ConfigError` for what cannot work here. It runs before anything is written."""

    def doctor(self, launch: Launch | None) -> Iterable[Finding]:
        """Checks access, rights and GPUs, for a spec if there is one. A `FatalError` counts as a problem."""
        if launch:
            self.check(launch)
            yield Finding("ok", "The scheduler accepts the spec.")

    @abstractmethod
    def render(self, launch: Launch) -> str:
        """Exactly what `submit` sends. It is pure, and holds no secret."""

    @abstractmethod
    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        """Starts the nodes, or raises and leaves nothing behind. Returns the handle for the calls below."""

    @abstractmethod
    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState: ...

    @abstractmethod
    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Ends the job, letting its nodes save. The request is already in the run's folder."""

    def preempt(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Makes all nodes leave. Only a `foreground` scheduler is asked to."""
        self.cancel(submission, handle)

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        raise ConfigError(f"A run on {submission.record.scheduler} cannot be scaled.")

    def logs(self, submission: Submission, handle: dict[str, Any]) -> Iterable[str]:
        """The scheduler's own output, for a job whose agents never got to write to the run's folder."""
        return ()

    def replace_bad_nodes(self, submission: Submission, handle: dict[str, Any]) -> Iterable[str]:
        """For a job that cannot replace the nodes that are set aside by itself. Returns news for the user.

        A command that follows the live run calls it at every poll. It raises nothing but `StorageError`.
        """
        return ()
