"""Commands that lead up to a run."""

import shlex
import sys
from pathlib import Path

import click
import yaml

from launcher.commands.observe import run_argument, set_option
from launcher.commands.results import checkpoint_option, new_code_option
from launcher.runs import finding, submitting
from launcher.runs.actions import forking
from launcher.runs.status import RunStatus, run_status
from launcher.schedulers import find_scheduler, is_for_submit
from launcher.schedulers.base import Scheduler
from launcher.schedulers.local.debug import DebugScheduler
from launcher.spec.model import Spec
from launcher.spec.starter import write_starter
from launcher.sweeps import driving
from launcher.sweeps.trials import plan_trials
from launcher.views import display
from launcher.views.waiting import say, wait_for
from trainer.config.reading.composing import Tree, compose
from trainer.config.reading.reader import read_tree
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.admission import check_shards
from trainer.run.folder import Submission

spec_argument = click.argument("spec_path", metavar="SPEC", type=click.Path(path_type=Path))
wait_option = click.option(
    "--wait/--detach", default=None, help="Whether to stay and watch. Default: on this box, and for a sweep."
)


@click.command("init")
@click.argument("folder", type=click.Path(path_type=Path), default=".")
def init_command(folder: Path) -> None:
    """Writes a working task and spec to start from."""
    for path in write_starter(folder):
        print(f"Wrote {path}")
    print(f"Train it with: launcher submit {shlex.quote(str(folder / 'spec.yaml'))}")


@click.command("validate")
@spec_argument
@set_option
@click.option(
    "--print", "printing", is_flag=True, help="Prints it with its bases, flags and variables filled in."
)
def validate_command(spec_path: Path, overrides: tuple[str, ...], printing: bool) -> None:
    """Checks a spec, without running or importing anything."""
    tree = _composed(spec_path, overrides)
    if tree.is_sweep:
        trials = [planned.spec for planned in plan_trials(tree)]
        names = "".join(f"\n  {spec.name}" for spec in trials)
        found = f"Its {len(trials)} trials are in {trials[0].storage}:{names}"
    else:
        trials = [read_tree(Spec, tree)]
        found = f"Its run is {trials[0].run_url}"
    for warning in dict.fromkeys(filter(None, (check_shards(spec.config()) for spec in trials))):
        print(warning, file=sys.stderr)
    if printing:
        print(
            yaml.safe_dump_all((spec.as_given() for spec in trials), sort_keys=False, allow_unicode=True),
            end="",
        )
    else:
        print(f"{spec_path} is valid. {found}")


@click.command("submit")
@click.argument("reference", metavar="SPEC")
@click.option("--scheduler", "-s", "name", help="Where to run. Default: local, or where a stored run ran.")
@set_option
@click.option("--dry-run", is_flag=True, help="Prints what would be sent to the scheduler, and stops.")
@wait_option
@click.option("--debug", is_flag=True, help="Runs one worker in this terminal, where breakpoint() works.")
def submit_command(
    reference: str,
    name: str | None,
    overrides: tuple[str, ...],
    dry_run: bool,
    wait: bool | None,
    debug: bool,
) -> None:
    """Starts a run or a sweep, or resumes it. A waiting submit exits with 0 only on success.

    In place of SPEC, a run's name or folder resumes it with the settings and code that it has.
    """
    if debug and (name not in (None, "local") or wait is False):
        raise click.UsageError("--debug runs in this terminal, so it cannot go with --scheduler or --detach.")
    if stored_run := _stored_run(reference):
        spec, workdir, frozen = _stored(stored_run, overrides, {}, new_code=debug)
        name = name or _scheduler_of(stored_run)
    elif (tree := _composed(Path(reference), overrides)).is_sweep:
        if debug:
            raise ConfigError("--debug takes one run, and this is a sweep. Add --set sweep=null.")
        sys.exit(
            driving.submit(
                tree, name or "local", [reference, *overrides], dry_run=dry_run, wait=wait is not False
            )
        )
    else:
        spec, workdir, frozen = read_tree(Spec, tree), tree.folder, None
    name = DebugScheduler.name if debug else name or "local"
    scheduler = DebugScheduler() if debug else find_scheduler(name)
    attached = scheduler.foreground if wait is None else wait
    if dry_run:
        print(submitting.dry_run(spec, workdir, scheduler, attached=attached))
    elif draft := submitting.draft(spec, workdir, name, scheduler, attached=attached, frozen=frozen):
        _see_off(submitting.start(draft, scheduler), scheduler, "Submitted", attached=attached)
    else:
        print(
            display.printable(
                str(submitting.Finished.of(spec, Path(frozen.code.home) if frozen else workdir))
            )
        )


@click.command("fork")
@run_argument
@click.option("--name", "new_name", required=True, metavar="NEW", help="The new run's name.")
@checkpoint_option
@set_option
@new_code_option
@click.option("--scheduler", "-s", "name", help="Where to run. Default: where RUN ran.")
@wait_option
def fork_command(
    run: str,
    new_name: str,
    checkpoint: str,
    overrides: tuple[str, ...],
    new_code: bool,
    name: str | None,
    wait: bool | None,
) -> None:
    """Starts a new run beside RUN, from the whole state of one of its checkpoints."""
    parent = finding.find_submission(run)
    stored = _stored(parent, (*overrides, f"name={new_name}"), finding.secrets_of(run), new_code=new_code)
    scheduler = find_scheduler(name := name or _scheduler_of(parent))
    attached = scheduler.foreground if wait is None else wait
    submission = forking.fork(parent, checkpoint, stored, name, scheduler, attached=attached)
    assert submission.record.parent
    verb = f"Forked step {submission.record.parent.step} of {parent.run.name}, and submitted"
    _see_off(submission, scheduler, verb, attached=attached)


def _composed(path: Path, overrides: tuple[str, ...]) -> Tree:
    tree = compose(Spec, path, overrides)
    for warning in tree.warnings:
        _warn(str(warning))
    return tree


def _stored_run(reference: str) -> Submission | None:
    """None for what can only be meant as a spec file, whose reader then says what is wrong with it."""
    if finding.is_spec(reference) or reference.endswith((".yaml", ".yml")):
        return None
    if is_url(reference):
        return finding.find_submission(reference)
    if submission := (run := finding.find_run(reference)).latest_submission():
        return submission.unless_refused()
    finding.refuse_if_sweep(run)
    return None


def _stored(
    submission: Submission, overrides: tuple[str, ...], secrets: dict[str, str], *, new_code: bool
) -> forking.Stored:
    return forking.stored_spec(submission, overrides, secrets, _warn, new_code=new_code)


def _warn(text: str) -> None:
    print(display.printable(f"WARNING: {text}"), file=sys.stderr)


def _scheduler_of(submission: Submission) -> str:
    return submission.record.scheduler if is_for_submit(submission.record.scheduler) else "local"


def _see_off(submission: Submission, scheduler: Scheduler, verb: str, *, attached: bool) -> None:
    url = submission.run.url
    if isinstance(scheduler, DebugScheduler):
        scheduler.wait()
        _exit_as(run_status(submission))
    elif not attached:
        print(f"{verb} {url} to {submission.record.scheduler}")
        print(f"Follow it with: launcher logs -f {shlex.quote(url)}")
    else:
        try:
            status = wait_for(submission, scheduler, f"{verb} {url} to {submission.record.scheduler}")
        except KeyboardInterrupt:
            if not scheduler.foreground:
                print(f"\nThe run goes on. Stop it with: launcher cancel {shlex.quote(url)}", file=sys.stderr)
            sys.exit(130)
        _exit_as(status)


def _exit_as(status: RunStatus) -> None:
    error = status.refusal or status.error
    say(f"\n{display.describe(status)}", sys.stderr if error else sys.stdout)
    if error or status.state != "succeeded":
        sys.exit(2 if error and error.kind == "config" else 1)
