"""Commands that change a live run."""

import sys

import click

from launcher.commands.observe import run_argument
from launcher.runs import submitting
from launcher.runs.status import RunStatus, find_submission, run_status
from launcher.schedulers import find_scheduler
from launcher.views import display
from trainer.errors import ConfigError


@click.command("cancel")
@run_argument
def cancel_command(run: str) -> None:
    """Saves a run and stops it. Submitting it again resumes it."""
    submission = find_submission(run)
    if not (status := run_status(submission)).is_live:
        print(f"{status.name} is not live: {_state(status)}")
        return
    if status.storage_error:
        patience = submission.config.recovery.grace_period
        warning = f"The run tries to save for up to {patience:g} s. {status.storage_error}"
        print(display.printable(warning), file=sys.stderr)
    submitting.cancel(submission, find_scheduler(submission.record.scheduler))
    status = run_status(submission)
    saved = (
        "no checkpoint"
        if status.checkpoint_step is None
        else f"a checkpoint of step {status.checkpoint_step}"
    )
    print(f"{status.name} is {status.state}, with {saved}.")


@click.command("scale")
@run_argument
@click.argument("nodes", type=int)
def scale_command(run: str, nodes: int) -> None:
    """Resizes a live run to NODES nodes, within its spec's range."""
    submission = find_submission(run)
    status, handle, allowed = run_status(submission), submission.handle(), submission.config.resources.nodes
    if not status.is_live or handle is None:
        raise ConfigError(f"{status.name} cannot be scaled: {_state(status)}")
    if not allowed.min <= nodes <= allowed.max:
        raise ConfigError(
            f"{nodes} is outside resources.nodes, which is {allowed}. "
            "To change that, cancel the run and submit it again."
        )
    find_scheduler(submission.record.scheduler).scale(submission, handle, nodes)
    submission.request(nodes=nodes)
    print(f"Scaling {status.name} to {nodes} nodes.")


def _state(status: RunStatus) -> str:
    return display.printable(f"its state is {status.state}. {status.reason or ''}".rstrip())
