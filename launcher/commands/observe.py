"""Commands that look at runs."""

import contextlib
import json
import sys
import time
from pathlib import Path

import click

from launcher.runs.status import RunStatus, find_run, find_submission, run_status
from launcher.schedulers import find_scheduler
from launcher.views import display
from launcher.views.waiting import follow, print_lines
from trainer.errors import FatalError
from trainer.run.folder import RunFolder
from trainer.run.journal import Follower
from trainer.storage import StorageError, open_storage
from trainer.storage.parallel import parallel_map

run_argument = click.argument("run")
json_option = click.option("--json", "as_json", is_flag=True, help="Prints JSON.")


@click.command("status")
@run_argument
@json_option
@click.option("--watch", "-w", "watching", is_flag=True, help="Shows curves and events until the run ends.")
def status_command(run: str, as_json: bool, watching: bool) -> None:
    """Shows how a run is doing, or why it failed."""
    if watching:
        if as_json:
            raise click.UsageError("--watch cannot go with --json.")
        from launcher.views.watching import watch

        with contextlib.suppress(KeyboardInterrupt):
            watch(find_submission(run))
        return
    submission = find_submission(run)
    status = run_status(submission).replace(damaged_records=tuple(submission.damaged_records()))
    print(status.model_dump_json(indent=2) if as_json else display.describe(status))


@click.command("logs")
@run_argument
@click.option("--follow", "-f", "following", is_flag=True, help="Keeps printing until the run ends.")
def logs_command(run: str, following: bool) -> None:
    """Prints the output of all nodes, over all submissions."""
    submission = find_submission(run)
    logs = Follower(submission.run.storage, "logs")
    for rows in logs.batches_by_time():
        print_lines(None, [display.log_line(row) for row in rows])
    if following and submission.outcome() is None:
        follow(submission, find_scheduler(submission.record.scheduler), logs, print_lines)
    if not submission.run.storage.list(f"logs/{submission.number:06d}") and (handle := submission.handle()):
        own_output = find_scheduler(submission.record.scheduler).logs(submission, handle)
        print_lines(None, [display.printable(line) for line in own_output])


@click.command("list")
@click.argument("storage", default="runs")
@json_option
def list_command(storage: str, as_json: bool) -> None:
    """Lists the runs in a storage location, or in a spec's. Default: runs/ here."""
    url = find_run(storage).url.rpartition("/")[0] if Path(storage).is_file() else storage
    statuses = list_runs(url)
    if as_json:
        print(json.dumps([status.model_dump(mode="json") for status in statuses], indent=2))
    elif not statuses:
        print(f"There are no runs in {url}.")
    else:
        rows = [
            (
                s.name,
                s.state,
                display.steps(s),
                s.scheduler,
                f"{display.duration(time.time() - s.time)} ago",
                display.scores(s.validation),
            )
            for s in statuses
        ]
        print(display.table(("NAME", "STATE", "STEP", "SCHEDULER", "UPDATED", "VALIDATION"), rows))


def list_runs(url: str) -> list[RunStatus]:
    """One unreadable run is reported, and does not hide the others."""
    storage = open_storage(url)

    def status_of(name: str) -> RunStatus | None:
        try:
            submission = RunFolder(storage.child(name)).latest_submission()
            return run_status(submission) if submission else None
        except (FatalError, StorageError) as error:
            print(error, file=sys.stderr)
            return None

    return [status for status in parallel_map(status_of, storage.folders(), threads=16) if status]
