"""Works out a run's state from its folder and, while it matters, from the scheduler."""

import time
from typing import Any

from pydantic import field_serializer

from launcher.schedulers import find_scheduler
from launcher.schedulers.base import JobState, Scheduler
from trainer.config.script import ScriptConfig
from trainer.errors import ConfigError, FatalError
from trainer.run.admission import DISK_WAS_FULL, abandoned_outcome
from trainer.run.catalog import Catalog, Manifest
from trainer.run.folder import Submission
from trainer.run.liveness import is_stale, state_of_job
from trainer.run.records import BadNode, Failure, Outcome, Parent, Progress, State
from trainer.storage.directory import volume

DISK_IS_FULL = "The run's disk is full."


class RunStatus(Progress):
    name: str
    url: str
    scheduler: str
    submission: int
    state: State
    error: Failure | None = None
    reason: str | None = None
    """What the scheduler says of nodes that are not running."""
    checkpoint_age: float | None = None
    stale: bool = False
    """Running, but its progress has not been renewed since `time`."""
    refusal: Failure | None = None
    """Why the latest resume was refused, which left the run as it was."""
    bad_nodes: tuple[BadNode, ...] = ()
    damaged_records: tuple[str, ...] = ()
    """Only `launcher status` looks for them, since that takes many requests."""

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running") or self.requeued

    requeued: bool = False
    """Preempted, and its scheduler will bring it back."""
    is_script: bool = False
    parent: Parent | None = None
    """Where a fork came from."""

    @field_serializer("step", "samples")
    def _unless_unknown(self, count: int) -> int | None:
        """A script's steps are its own."""
        return None if self.is_script else count


def ask_scheduler(submission: Submission, handle: dict[str, Any]) -> JobState:
    return find_scheduler(submission.record.scheduler).status(submission, handle)


def job_state(submission: Submission, scheduler: Scheduler | None = None) -> JobState:
    return state_of_job(submission, scheduler.status if scheduler else ask_scheduler)


def run_status(submission: Submission, scheduler: Scheduler | None = None) -> RunStatus:
    submission = submission.unless_refused()
    status = brief_status(submission, scheduler)
    facts: dict[str, Any] = {"refusal": submission.refusal, "bad_nodes": tuple(submission.bad_nodes())}
    # A save may be committed after the last progress, and even after the outcome.
    if (status.state != "running" or status.stale) and (saved := _newest_checkpoint(submission)):
        facts |= {
            "step": max(status.step, saved.step),
            "checkpoint_step": saved.step,
            "checkpoint_time": saved.time,
            "checkpoint_age": max(0.0, time.time() - saved.time),
        }
    if status.state != "succeeded" and not status.storage_error:
        if not status.is_live and submission.ended_on_a_full_disk():
            facts["storage_error"] = DISK_WAS_FULL
        elif volume.is_full(status.url):
            facts["storage_error"] = DISK_IS_FULL
    return status.replace(**facts)


def _newest_checkpoint(submission: Submission) -> Manifest | None:
    try:
        return Catalog(submission.run.storage).newest()
    except ConfigError:  # Of a later format, which the commands that need it will say.
        return None


def brief_status(submission: Submission, scheduler: Scheduler | None = None) -> RunStatus:
    """Of this very submission, and without what takes a listing: for asking often."""
    outcome, job = submission.outcome(), JobState(alive=False)
    if outcome is None:
        try:
            job = job_state(submission, scheduler)
        except FatalError as error:
            job = JobState(alive=True, reason=f"{submission.record.scheduler} cannot be asked: {error}")
        if not job.alive:  # Read again, since it may have ended in between.
            outcome = submission.outcome() or abandon(submission, job)
    own_progress = (outcome and outcome.progress) or submission.progress()
    progress = own_progress or submission.run.last_progress() or Progress()
    facts: dict[str, Any] = dict(progress)
    if outcome:
        facts |= {"state": outcome.state, "error": outcome.error, "seconds_left": None}
    elif own_progress is None:
        facts |= {"state": "pending", "world_size": 0}
    elif progress.activity == "preempted":
        facts |= {"state": "preempted", "requeued": True}
    else:
        facts |= {"state": "running"}
        # While a script waits for nodes, nobody has anything to report.
        idle = progress.activity == "waiting for nodes" and isinstance(submission.config, ScriptConfig)
        if is_stale(submission, progress) and not idle:
            speeds = ("samples_per_second", "tokens_per_second", "mfu", "seconds_left")
            facts |= {"stale": True, **dict.fromkeys(speeds)}
    return RunStatus(
        **facts,
        name=submission.run.name,
        url=submission.run.url,
        scheduler=submission.record.scheduler,
        submission=submission.number,
        is_script=bool(submission.record.spec.get("script")),
        parent=submission.record.parent,
        reason=job.reason,
        checkpoint_age=progress.checkpoint_time and max(0.0, time.time() - progress.checkpoint_time),
    )


def abandon(submission: Submission, job: JobState) -> Outcome:
    if job.cancelled:
        return Outcome(state="cancelled", progress=submission.progress())
    return abandoned_outcome(submission, Failure(kind="lost", message=job.reason) if job.reason else None)
