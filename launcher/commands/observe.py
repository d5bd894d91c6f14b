"""Commands that look at runs."""

import contextlib
import json
import sys
import time

import click

from launcher.runs import comparison, settings
from launcher.runs.finding import find_run, find_storage, find_submission, is_spec
from launcher.runs.status import RunStatus, run_status
from launcher.schedulers import find_scheduler
from launcher.sweeps import view as sweep_view
from launcher.sweeps.folder import find_sweep
from launcher.views import comparison as comparison_view
from launcher.views import display
from launcher.views.files import file_at, write_page
from launcher.views.waiting import follow, print_lines
from trainer.errors import ConfigError
from trainer.run.folder import RunFolder
from trainer.run.journal import Follower
from trainer.storage import open_storage

_WIDEST_SETTINGS = 60

run_argument = click.argument("run")
json_option = click.option("--json", "as_json", is_flag=True, help="Prints JSON.")
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY.PATH=VALUE", help="Overrides a key."
)


@click.command("status")
@run_argument
@json_option
@click.option("--watch", "-w", "watching", is_flag=True, help="Shows curves and events until the run ends.")
def status_command(run: str, as_json: bool, watching: bool) -> None:
    """Shows how a run or a sweep is doing, or why it failed."""
    if watching:
        if as_json:
            raise click.UsageError("--watch cannot go with --json.")
        from launcher.views.watching import watch

        with contextlib.suppress(KeyboardInterrupt):
            watch(find_submission(run))
        return
    if sweep := find_sweep(run):
        found = sweep.status()
        print(json.dumps(sweep_view.as_json(found), indent=2) if as_json else sweep_view.describe(found))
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
    found = find_storage(storage)
    runs = comparison.among_their_task(comparison.read_runs(comparison.folders_in(found)))
    if as_json:
        print(
            json.dumps(
                [run.status.model_dump(mode="json") | {"settings": run.settings} for run in runs], indent=2
            )
        )
    elif not runs:
        print(f"There are no runs in {found.url}.")
    else:
        rows = [
            (
                run.name,
                comparison_view.state_of(run.status),
                display.steps(run.status),
                run.status.scheduler,
                f"{display.duration(time.time() - run.status.time)} ago",
                display.scores(run.status.validation),
                display.shortened(settings.briefly(run.settings), _WIDEST_SETTINGS),
            )
            for run in runs
        ]
        print(
            display.table(("NAME", "STATE", "STEP", "SCHEDULER", "UPDATED", "VALIDATION", "SETTINGS"), rows)
        )


def list_runs(url: str) -> list[RunStatus]:
    return [run.status for run in comparison.read_runs(comparison.folders_in(open_storage(url)))]


@click.command("compare")
@click.argument("references", metavar="RUN...", nargs=-1, required=True)
@click.option("--by", metavar="SCORE[:min|:max]", help="What to sort by. Default: the first tracked score.")
@json_option
@click.option("--output", "-o", metavar="FILE.html", help="Also writes a page with the curves of all.")
def compare_command(references: tuple[str, ...], by: str | None, as_json: bool, output: str | None) -> None:
    """Shows the settings in which runs differ beside their scores, the best run first.

    A RUN may also be a sweep or a storage location, which stands for all its runs.
    """
    folders = {run.url: run for reference in references for run in _runs_of(reference)}
    if not (runs := comparison.read_runs(list(folders.values()))):
        raise ConfigError("There is no run to compare yet.")
    order = comparison.order_of(runs, by)
    runs = comparison.ranked(comparison.with_differing_settings(runs), order)
    print(
        json.dumps([run.as_json() for run in runs], indent=2)
        if as_json
        else comparison_view.describe(runs, order)
    )
    if output:
        from launcher.views.report.comparison import render_comparison

        page = render_comparison(runs, order, {url: run.storage for url, run in folders.items()})
        write_page(page, path := file_at(output, "comparison.html"))
        print(f"Wrote {path}", file=sys.stderr if as_json else sys.stdout)


def _runs_of(reference: str) -> list[RunFolder]:
    if sweep := find_sweep(reference):
        return sweep.folders()
    run = find_run(reference)
    if not is_spec(reference) and not run.storage.folders("submissions"):
        inside = comparison.folders_in(open_storage(run.url))
        if any(one.storage.folders("submissions") for one in inside):
            return inside
    return [find_submission(reference).run]
