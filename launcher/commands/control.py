"""Commands that ask something of a live run, or remove one that has ended."""

import sys

import click

from launcher.commands.observe import run_argument
from launcher.runs import submitting
from launcher.runs.actions import deleting
from launcher.runs.actions.profiling import take_profile
from launcher.runs.finding import find_submission
from launcher.runs.status import RunStatus, run_status
from launcher.schedulers import find_scheduler
from launcher.sweeps import view as sweep_view
from launcher.sweeps.folder import find_sweep
from launcher.views import display
from trainer.config.units import number_of
from trainer.errors import ConfigError


@click.command("cancel")
@run_argument
def cancel_command(run: str) -> None:
    """Saves a run, or a sweep's trials, and stops it. Submitting it again resumes it."""
    if sweep := find_sweep(run):
        if sweep.status().state == "running":
            sweep.cancel()
        print(sweep_view.describe(sweep.status()))
        return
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
    print(f"{status.name} is {status.state}{'' if status.is_script else f', with {saved}'}.")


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
    if nodes < (fewest := submission.config.fewest_nodes):
        raise ConfigError(f"The run needs {fewest} nodes to hold its train.shards.")
    find_scheduler(submission.record.scheduler).scale(submission, handle, nodes)
    submission.request(nodes=nodes)
    print(f"Scaling {status.name} to {number_of(nodes, 'node')}.")


@click.command("profile")
@run_argument
@click.option("--steps", type=click.IntRange(1, 100), default=5, show_default=True, help="How many to trace.")
@click.option(
    "--top", type=click.IntRange(1, 100), default=15, show_default=True, help="How many operators to show."
)
def profile_command(run: str, steps: int, top: int) -> None:
    """Has a live run trace a few steps of rank 0 into its folder, and prints the top operators."""
    submission = find_submission(run)
    if (status := run_status(submission)).is_script:
        raise ConfigError(f"{status.name} runs a script, whose steps are its own. Use torch.profiler in it.")
    if not status.is_live:
        raise ConfigError(f"{status.name} cannot be profiled: {_state(status)}")
    print(f"Waiting for {status.name} to trace {number_of(steps, 'step')}.", file=sys.stderr)
    profile, trace = take_profile(submission, steps)
    last, each = profile.first_step + profile.steps - 1, 1000 * profile.seconds / profile.steps
    print(f"Steps {profile.first_step} to {last} took {each:.4g} ms each, with the profiler on.")
    print(f"{display.operators(profile, top)}\nPerfetto and chrome://tracing open the trace: {trace}")


@click.command("delete")
@run_argument
@click.option("--yes", "-y", is_flag=True, help="Does not ask first.")
def delete_command(run: str, yes: bool) -> None:
    """Removes a run that is not live, or a sweep with its trials. Forks of it are not affected."""
    sweep = find_sweep(run)
    if sweep and sweep.status().state == "running":
        raise ConfigError(f"The sweep {sweep.name} is live. Stop it first with `launcher cancel`.")
    doomed = sweep.submissions() if sweep else [find_submission(run)]
    size = sum(map(deleting.check_deletable, doomed)) / 2**20
    what = f"the sweep {sweep.name} and its {number_of(len(doomed), 'run')}" if sweep else doomed[0].run.url
    if not yes:
        click.confirm(
            display.printable(f"Delete {what} ({size:,.1f} MiB)? This cannot be undone."), abort=True
        )
    for submission in doomed:
        deleting.delete(submission)
    if sweep:
        sweep.storage.delete_all()
    print(display.printable(f"Deleted {what}"))


def _state(status: RunStatus) -> str:
    return display.printable(f"its state is {status.state}. {status.reason or ''}".rstrip())
