"""Whether a run is live. Where no scheduler can be asked, the process that owns it leaves signs of life."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from trainer.errors import ConfigError
from trainer.run.admission import abandoned_outcome
from trainer.run.folder import Submission
from trainer.run.records import Progress
from trainer.storage import StorageError

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
SUBMIT_SECONDS = 120.0
"""How long a submission may be without a handle before a submitter on another machine is taken for dead."""
STALE_SECONDS = 10.0
"""How far progress may be overdue, beyond two of the storage's periods."""


@dataclass(frozen=True)
class JobState:
    alive: bool
    """Whether it is queued or running, or will be again without anyone's help."""
    reason: str | None = None
    """Why nodes are not running or why they ended, in the scheduler's words."""
    cancelled: bool = False
    """Whether it was cancelled through the scheduler itself, with no node running to record that."""


Ask = Callable[[Submission, dict[str, Any]], JobState]
"""Finds out about the job that a handle names, as a scheduler's `status` does."""


def ask_folder(submission: Submission, handle: dict[str, Any]) -> JobState:
    """A job without signs of life counts as alive until the folder says that it has stopped."""
    if "pid" in handle:
        return JobState(alive=is_present(handle))
    return JobState(alive=abandoned_outcome(submission).state == "failed")


def state_of_job(submission: Submission, ask: Ask = ask_folder) -> JobState:
    if (handle := submission.handle()) is not None:
        return ask(submission, handle)
    if original := submission.copied_from:
        return JobState(alive=False, reason=f"This is a copy of {original}, and has no job of its own.")
    if progress := submission.progress():
        return JobState(alive=not is_stale(submission, progress), reason="Its job's handle is lost.")
    submitter = submission.record.submitter
    if submitter and is_here(submitter):
        alive = is_present(submitter)
    else:
        alive = time.time() - submission.record.time < SUBMIT_SECONDS
    return JobState(alive, "being submitted" if alive else "Its submit ended without recording a job.")


def is_stale(submission: Submission, progress: Progress) -> bool:
    return time.time() - progress.time > STALE_SECONDS + 2 * submission.storage.refresh_seconds


def refuse_if_live(submission: Submission, ask: Ask = ask_folder) -> None:
    if submission.outcome() is None and state_of_job(submission, ask).alive:
        raise ConfigError(
            f"{submission.run.url} is live on {submission.record.scheduler}, so it is not started twice. "
            "Follow it with `launcher logs -f`, or stop it with `launcher cancel`."
        )


def presence_of(pid: int) -> dict[str, Any]:
    return {"machine": _machine(), "pid": pid, "started": _start_time(pid), "seen": time.time()}


def is_here(handle: dict[str, Any]) -> bool:
    return bool(handle["machine"] == _machine())


def is_present(handle: dict[str, Any]) -> bool:
    if not is_here(handle):
        return bool(time.time() - handle["seen"] < EXPIRY_SECONDS)
    try:
        same_process = abs(_start_time(handle["pid"]) - handle["started"]) < 1
        return bool(same_process and psutil.Process(handle["pid"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


@contextlib.contextmanager
def present(submission: Submission, **details: Any) -> Iterator[None]:
    """Keeps the submission's handle fresh, which is all that another machine can go by."""
    leaving = threading.Event()

    def renew() -> None:
        while not leaving.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StorageError):
                submission.set_handle(presence_of(os.getpid()) | details)

    submission.set_handle(presence_of(os.getpid()) | details)
    threading.Thread(target=renew, name="presence", daemon=True).start()
    try:
        yield
    finally:
        leaving.set()


def _start_time(pid: int) -> float:
    # Since boot, so that setting the clock does not make a process look like another.
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _machine() -> str:
    # A container may share the host's name, yet number its processes apart.
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}".strip()
