"""The one worker of `submit --debug`. It has the terminal, and nothing watches it for hangs."""

import bdb
import contextlib
import os
import pdb
import signal
import socket
import subprocess
import sys

from components.preparation import Prepared, prepare
from trainer.config.script import ScriptConfig
from trainer.errors import FatalError
from trainer.process.failures import describe_failure
from trainer.process.status import WorkerStatus
from trainer.run.code import script_import_path
from trainer.run.folder import Submission, open_submission
from trainer.run.liveness import present
from trainer.run.records import Failure, Outcome


def train(ready: Prepared) -> None:
    # Only now, since `setup` may have installed another torch.
    from trainer.distributed.engine_group import engine_group
    from trainer.standalone.training import train_in_group

    record = ready.submission.record
    # A breakpoint in a loader process would have no terminal, and there is no other worker to hold a shard.
    spec = record.spec | {"train": record.spec["train"] | {"loader_workers": 0, "shards": 1}}
    submission = Submission(ready.submission.run, record.replace(spec=spec))
    with engine_group(submission.task_config) as (group, runtime):
        train_in_group(submission, group, runtime)


def run_script(ready: Prepared, config: ScriptConfig) -> Outcome:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"), "1"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "PYTHONPATH": script_import_path(),
    }
    signal.signal(signal.SIGINT, lambda *_: None)  # The script gets it from the terminal too.
    with subprocess.Popen(config.command(ready.python), env=os.environ | variables) as script:
        while script.poll() is None:
            if ready.submission.requests().cancel:
                script.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                script.wait(1.0)
    if script.returncode == -signal.SIGINT or ready.submission.requests().cancel:
        return Outcome(state="cancelled")
    if script.returncode:
        message = f"The script exited with code {script.returncode}"
        return Outcome(state="failed", error=Failure(kind="exception", message=message))
    return Outcome(state="succeeded")


def main(run: str, number: int) -> None:
    submission = open_submission(run, number)
    with present(submission), contextlib.ExitStack() as stack:
        try:
            ready = stack.enter_context(prepare(submission))
            if isinstance(config := ready.submission.config, ScriptConfig):
                submission.end(run_script(ready, config))
            else:
                train(ready)
        except (bdb.BdbQuit, KeyboardInterrupt):
            submission.end(Outcome(state="cancelled", progress=submission.progress()))
        except Exception as error:
            failure = describe_failure(error, WorkerStatus())
            failure = next(reversed(submission.failures()), failure)  # That one knows its step.
            submission.end(Outcome(state="failed", error=failure, progress=submission.progress()))
            if sys.stdin.isatty() and not isinstance(error, FatalError):
                print(f"{failure.traceback or ''}{failure}\nThe debugger is where that was raised.")
                pdb.post_mortem(error.__traceback__)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
