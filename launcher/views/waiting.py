"""A waiting submit, and `logs -f`: follows a submission until its nodes are gone."""

import contextlib
import errno
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from launcher.runs.status import RunStatus, brief_status, run_status
from launcher.schedulers.base import Scheduler
from launcher.views import display
from trainer.config.values import is_url
from trainer.errors import FatalError
from trainer.run.folder import Submission
from trainer.run.journal import Follower
from trainer.storage import StorageError
from trainer.storage.retry import retry_for

Show = Callable[[RunStatus | None, list[str]], None]
"""Takes the status, if the storage answered, and new lines of output."""


def follow(submission: Submission, scheduler: Scheduler, logs: Follower | None, show: Show) -> RunStatus:
    """Outlasts an outage of the storage, as the run itself does."""
    handle, reason = submission.handle(), None
    remote = is_url(submission.run.url) or not scheduler.foreground
    ended_at = None
    while True:
        handle_is_alive = _is_alive(submission, scheduler, handle)
        try:
            status = brief_status(submission, scheduler)
            for rows in logs.batches_by_time() if logs else ():
                show(status, [display.log_line(row) for row in rows])
            handle = submission.handle() or handle
            news = list(scheduler.replace_bad_nodes(submission, handle)) if handle and status.is_live else []
        except StorageError as error:
            if not handle_is_alive:
                raise
            show(None, [] if reason == "storage" else [f"The run's folder cannot be read just now: {error}"])
            reason = "storage"
        else:
            if status.is_live and status.reason and status.reason != reason:
                news.append(status.reason)
            reason = status.reason
            show(status, [display.printable(f"{status.scheduler}: {line}") for line in news])
            if not status.is_live:
                # The nodes' last lines come a moment after the outcome, and after a failure so does a save.
                ended_at = ended_at or time.monotonic()
                patience = 30 + (status.state == "failed") * submission.config.recovery.grace_period
                if handle is None or not handle_is_alive or time.monotonic() - ended_at > patience:
                    return retry_for(lambda: run_status(submission, scheduler), 10.0)
        time.sleep(1.0 if remote and time.monotonic() - (ended_at or -math.inf) > 5 else 0.1)


def wait_for(submission: Submission, scheduler: Scheduler, greeting: str | None = None) -> RunStatus:
    logs = Follower(submission.run.storage, f"logs/{submission.number:06d}")
    with contextlib.ExitStack() as stack:
        preempt = None
        if scheduler.foreground:
            preempt = stack.enter_context(_signals_stop_the_run(submission, scheduler))
        show = stack.enter_context(_progress_bar()) if sys.stdout.isatty() else print_lines
        if preempt:
            show = _outlasting_its_output(show, preempt)
        show(None, [greeting] if greeting else [])
        return follow(submission, scheduler, logs, show)


def say(text: str, stream: TextIO) -> None:
    """Prints, if anyone is still there to read it."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        _discard(stream.fileno())


def _discard(descriptor: int) -> None:
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _outlasting_its_output(show: Show, preempt: Callable[[], None]) -> Show:
    """The run's processes end with this one, so an error in printing must not end it."""

    def outlasting(status: RunStatus | None, lines: list[str]) -> None:
        try:
            show(status, lines)
        except OSError as error:
            _discard(1)
            if error.errno == errno.EPIPE or (error.errno == errno.EIO and not _ignores_hangup()):
                preempt()
                _tell(b"The output was closed. Saving and stopping.\n")

    return outlasting


def _tell(message: bytes) -> None:
    """Unbuffered, as a signal handler needs it."""
    with contextlib.suppress(OSError):
        os.write(2, message)


def _ignores_hangup() -> bool:
    """As under nohup."""
    return signal.getsignal(signal.SIGHUP) is signal.SIG_IGN


def print_lines(_: RunStatus | None, lines: list[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _is_alive(submission: Submission, scheduler: Scheduler, handle: dict[str, Any] | None) -> bool:
    try:
        return handle is None or scheduler.status(submission, handle).alive
    except (FatalError, StorageError):
        return True


@contextlib.contextmanager
def _progress_bar() -> Iterator[Show]:
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[facts]}"),
    )
    with Progress(*columns, transient=True, auto_refresh=False) as bar:
        row = bar.add_task("starting", total=None, facts="")

        def show(status: RunStatus | None, lines: list[str]) -> None:
            for line in lines:
                bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
            if status and status.state == "running":
                loss = "" if status.loss is None else f"loss {status.loss:.4g}"
                facts = "  ".join([display.steps(status), loss, display.speed(status)])
                bar.update(
                    row,
                    description=status.activity,
                    completed=status.step,
                    total=status.total_steps,
                    facts=facts,
                )
            bar.refresh()

        yield show


@contextlib.contextmanager
def _signals_stop_the_run(submission: Submission, scheduler: Scheduler) -> Iterator[Callable[[], None]]:
    handle = retry_for(submission.handle, 10.0) or {}
    preempt = functools.partial(scheduler.preempt, submission, handle)
    with signals_stop(functools.partial(scheduler.cancel, submission, handle), preempt):
        yield preempt


@contextlib.contextmanager
def signals_stop(cancel: Callable[[], None], preempt: Callable[[], None]) -> Iterator[None]:
    def on_interrupt(*_: object) -> None:
        # A second Ctrl-C ends this process, and the run's processes end with it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _tell(b"\nSaving and stopping. Press Ctrl-C again to stop without saving.\n")
        cancel()

    others = [signal.SIGTERM, signal.SIGUSR1, *([] if _ignores_hangup() else [signal.SIGHUP])]
    handlers = {signal.SIGINT: on_interrupt} | dict.fromkeys(others, lambda *_: preempt())
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
