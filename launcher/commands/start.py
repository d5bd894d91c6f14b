"""Commands that lead up to a run."""

import shlex
import sys
from pathlib import Path

import click

from launcher.runs import submitting
from launcher.schedulers import find_scheduler
from launcher.spec.model import load_spec
from launcher.spec.starter import write_starter
from launcher.views import display
from launcher.views.waiting import say, wait_for

spec_argument = click.argument("spec_path", metavar="SPEC", type=click.Path(path_type=Path))
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY.PATH=VALUE", help="Overrides a key."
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
def validate_command(spec_path: Path, overrides: tuple[str, ...]) -> None:
    """Checks a spec, without running or importing anything."""
    spec = load_spec(spec_path, overrides)
    print(f"{spec_path} is valid. Its run is {spec.run_url}")


@click.command("submit")
@spec_argument
@click.option("--scheduler", "-s", "name", default="local", show_default=True, help="Where to run.")
@set_option
@click.option("--dry-run", is_flag=True, help="Prints what would be sent to the scheduler, and stops.")
@click.option("--wait/--detach", default=None, help="Whether to stay and watch. Default: only on this box.")
def submit_command(
    spec_path: Path, name: str, overrides: tuple[str, ...], dry_run: bool, wait: bool | None
) -> None:
    """Starts a run, or resumes it. A waiting submit exits with 0 only on success."""
    spec, workdir = load_spec(spec_path, overrides), spec_path.parent.resolve()
    scheduler = find_scheduler(name)
    attached = scheduler.foreground if wait is None else wait
    if dry_run:
        print(submitting.dry_run(spec, workdir, scheduler, attached=attached))
        return
    submission = submitting.submit(spec, workdir, name, scheduler, attached=attached)
    if submission is None:
        more = "A longer train.duration extends it, unless it stopped early."
        print(f"{spec.run_url} has finished. {'A new name runs it again.' if spec.script else more}")
        return
    if not attached:
        print(f"Submitted {spec.run_url} to {name}")
        print(f"Follow it with: launcher logs -f {shlex.quote(spec.run_url)}")
        return
    try:
        status = wait_for(submission, scheduler, f"Submitted {spec.run_url} to {name}")
    except KeyboardInterrupt:
        if not scheduler.foreground:
            print(
                f"\nThe run goes on. Stop it with: launcher cancel {shlex.quote(spec.run_url)}",
                file=sys.stderr,
            )
        sys.exit(130)
    error = status.refusal or status.error
    say(f"\n{display.describe(status)}", sys.stderr if error else sys.stdout)
    if error or status.state != "succeeded":
        sys.exit(2 if error and error.kind == "config" else 1)
