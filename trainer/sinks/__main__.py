"""Copies a run's history to a sink: `python -m trainer.sinks RUN wandb`. It also works after the run."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from trainer.errors import ConfigError
from trainer.run.folder import RunFolder, Submission
from trainer.run.journal import EventLog, Follower, Row, merge_history
from trainer.sinks.base import Sink, position
from trainer.sinks.processes import SECONDS_TO_FINISH
from trainer.storage import StorageError, open_storage
from trainer.storage.publisher import Publisher

POLL_SECONDS = 2.0
RETRY_SECONDS = 60.0


def open_sink(name: str, submission: Submission) -> Sink:
    try:
        if name == "wandb":
            from trainer.sinks.to_wandb import WandbSink

            return WandbSink(submission)
        from trainer.sinks.to_tensorboard import TensorBoardSink

        return TensorBoardSink(submission)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error}. It comes with the `{name}` extra. In a checkout: pip install '.[{name}]'"
        ) from error


def new_rows(run: RunFolder, finishing: threading.Event) -> Iterator[list[Row]]:
    """The history so far, and then what is added to it."""
    follower, reached, last_round = Follower(run.storage, "history"), (-1, ""), False
    found: list[Row] = []
    while not last_round:
        last_round = finishing.is_set()
        try:
            for row in follower.read():
                found.append(row)  # One by one, since the follower gives none twice, even after an error.
        except StorageError:
            if last_round:
                raise
        else:
            rows, found = [row for row in merge_history(found) if position(row) > reached], []
            reached = position(rows[-1]) if rows else reached
            yield rows
        finishing.wait(POLL_SECONDS)


def copy_history(run: RunFolder, name: str, finishing: threading.Event) -> None:
    submission = run.latest_submission()
    if submission is None:
        raise ConfigError(f"There is no run at {run.url}.")
    with contextlib.closing(open_sink(name, submission)) as sink:
        for rows in new_rows(run, finishing):
            sink.write(rows)


def follow(run: RunFolder, name: str) -> None:
    """Until standard input has a line or closes. The same error is reported once."""
    finishing, reported = threading.Event(), ""
    # Schedulers signal every process of a job, and the last rows are written only after that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)

    def await_the_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        finishing.set()
        time.sleep(2 * SECONDS_TO_FINISH)
        os._exit(1)  # Its worker may be dead, and then nobody else would end a client that hangs.

    threading.Thread(target=await_the_end, daemon=True).start()
    with contextlib.closing(Publisher(run.storage)) as publisher:
        while True:
            try:
                return copy_history(run, name, finishing)
            except Exception as error:  # A client may raise anything.
                if reported != (message := f"Training goes on without {name}: {error}"):
                    EventLog(publisher).record("sink-error", reported := message)
                if isinstance(error, ConfigError) or finishing.wait(RETRY_SECONDS):
                    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.sinks", description=__doc__)
    parser.add_argument("run", help="the run's URL or folder")
    parser.add_argument("sink", choices=["wandb", "tensorboard"])
    parser.add_argument("--follow", action="store_true", help="keep copying until standard input closes")
    arguments = parser.parse_args()
    at_once = threading.Event()
    at_once.set()
    try:
        run = RunFolder(open_storage(arguments.run))
        if arguments.follow:
            follow(run, arguments.sink)
        else:
            copy_history(run, arguments.sink, at_once)
    except (ConfigError, StorageError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
