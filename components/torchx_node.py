"""One replica of a TorchX app: `python -P -m components.torchx_node RUN DRAFT`.

TorchX calls a component for a dry run too, and never says whether it went on to submit. So the component
leaves only a draft in the run's folder, and the first replica to start makes that a submission.
"""

import argparse
import contextlib
import json
import os
import socket
import sys
import threading
import uuid
from collections.abc import Iterator

from components.agent.node import run_node
from components.agent.stopping import record_failure
from components.lifecycle import exit_codes
from trainer.errors import ConfigError, FatalError
from trainer.run import admission
from trainer.run.folder import RunFolder, Submission, read_record
from trainer.run.liveness import RENEWAL_SECONDS, presence_of
from trainer.run.records import Failure, Outcome, Submitted
from trainer.storage import StorageError, open_storage
from trainer.storage.retry import retry_for

NODES_FOLDER = "nodes"
"""In a submission's folder: a sign of life from each replica, which is all that `status` can go by."""


def draft_key(draft: str) -> str:
    return f"drafts/{draft}.json"


def join(run: RunFolder, draft: str) -> Submission:
    record = read_record(run.storage, draft_key(draft), Submitted)
    if record is None:
        raise FatalError(f"{run.url} has no draft {draft}. Is the storage the same on every node?")
    with contextlib.suppress(ConfigError):  # Another replica was first.
        admission.admit(run, run.submission(record.number - 1), record)
    submission = run.submission(record.number)
    if submission is None or submission.record != record:
        raise FatalError(
            f"{run.url} was submitted again while this app was queued, so it is not started twice."
        )
    submission.set_handle({"app": os.environ.get("TORCHX_JOB_ID")})
    return submission


@contextlib.contextmanager
def signs_of_life(submission: Submission) -> Iterator[None]:
    key, leaving = f"{NODES_FOLDER}/{uuid.uuid4().hex}.json", threading.Event()

    def renew() -> None:
        pause = 0.0
        while not leaving.wait(pause):
            pause = RENEWAL_SECONDS
            with contextlib.suppress(StorageError):
                submission.storage.write(key, json.dumps(presence_of(os.getpid())).encode(), durable=False)
        with contextlib.suppress(StorageError):
            submission.storage.delete([key])

    thread = threading.Thread(target=renew, name="presence", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(RENEWAL_SECONDS)


def _require_secrets(submission: Submission, names: list[str]) -> None:
    if missing := [name for name in names if name not in os.environ]:
        message = (
            f"{', '.join(missing)} did not reach {socket.gethostname()}. An AppDef is printed and stored, so "
            "secrets stay out of it. Give them to the nodes by this TorchX scheduler's own means."
        )
        record_failure(submission, Outcome(state="failed", error=Failure(kind="config", message=message)))
        raise ConfigError(message)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -P -m components.torchx_node", description=__doc__)
    parser.add_argument("run", help="the run's URL or folder")
    parser.add_argument("draft")
    parser.add_argument("--replica", default="0")
    parser.add_argument("--secret", action="append", default=[], help="a variable that must be set")
    arguments = parser.parse_args()
    on_one_host = os.environ.get("TORCHX_JOB_ID", "").startswith("local_cwd://")
    if on_one_host:
        os.environ.setdefault("LAUNCHER_ADDRESS", "127.0.0.1")
    try:
        run = RunFolder(open_storage(arguments.run))
        submission = retry_for(lambda: join(run, arguments.draft), 60.0)
        with signs_of_life(submission):
            _require_secrets(submission, arguments.secret)
            nodes_on_host = submission.config.resources.nodes.max if on_one_host else 1
            return run_node(run.url, submission.number, f"node{arguments.replica}", nodes_on_host)
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return exit_codes.FAILED if isinstance(error, FatalError) else 1


if __name__ == "__main__":
    sys.exit(main())
