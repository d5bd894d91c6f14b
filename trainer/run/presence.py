"""Whether the process that owns a submission still lives, for runs that no scheduler keeps track of."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from trainer.run.folder import Submission
from trainer.storage import StorageError

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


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
