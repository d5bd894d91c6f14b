"""A waiting submit, and `logs -f`: follows a submission until its nodes are gone."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from launcher.runs.status import RunStatus, run_status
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


def follow(submission: Submission, scheduler: Scheduler, logs: Follower, show: Show) -> RunStatus:
    """Outlasts an outage of the storage, as the run itself does."""
    handle, reason = submission.handle(), None
    remote = is_url(submission.run.url) or not scheduler.foreground
    ended_at = None
    while True:
        handle_is_alive = _is_alive(submission, scheduler, handle)
        try:
            status = run_status(submission, scheduler)
            lines = [display.log_line(row) for row in logs.read_by_time()]
            handle = submission.handle()
        except StorageError as error:
            if not handle_is_alive:
                raise
            show(None, [] if reason == "storage" else [f"The run's folder cannot be read just now: {error}"])
            reason = "storage"
        else:
            if status.is_live and status.reason and status.reason != reason:
                lines.append(display.printable(f"{status.scheduler}: {status.reason}"))
            reason = status.reason
            show(status, lines)
            if not status.is_live:
                # The nodes' last lines come a moment after the outcome.
                ended_at = ended_at or time.monotonic()
                if not handle_is_alive or time.monotonic() - ended_at > 30:
                    return status
        time.sleep(1.0 if remote and not ended_at else 0.1)


def wait_for(submission: Submission, scheduler: Scheduler) -> RunStatus:
    logs = Follower(submission.run.storage, f"logs/{submission.number:06d}")
    with contextlib.ExitStack() as stack:
        if scheduler.foreground:
            stack.enter_context(_signals_stop_the_run(submission, scheduler))
        show = stack.enter_context(_progress_bar()) if sys.stdout.isatty() else print_lines
        return follow(submission, scheduler, logs, show)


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
def _signals_stop_the_run(submission: Submission, scheduler: Scheduler) -> Iterator[None]:
    handle = retry_for(submission.handle, 10.0) or {}

    def cancel(*_: object) -> None:
        # A second Ctrl-C ends this process, and the run's processes end with it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nSaving and stopping. Press Ctrl-C again to stop without saving.\n")
        scheduler.cancel(submission, handle)

    def preempt(*_: object) -> None:
        scheduler.preempt(submission, handle)

    handlers = {signal.SIGINT: cancel, signal.SIGTERM: preempt, signal.SIGUSR1: preempt}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
        handlers[signal.SIGHUP] = preempt
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
