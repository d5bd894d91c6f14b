"""`launcher submit` for a sweep: in this terminal, or in a process that outlives it."""

import contextlib
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence

from launcher.sweeps.submitter import Submitter
from launcher.sweeps.trials import plan_trials
from launcher.sweeps.view import describe
from launcher.views import display
from launcher.views.waiting import say, signals_stop
from trainer.config.reading.composing import Tree
from trainer.errors import FatalError
from trainer.process.shadowing import PYTHON


def submit(tree: Tree, scheduler: str, words: Sequence[str], *, dry_run: bool, wait: bool) -> int:
    """`words` are the spec's path and the `--set` values that made the tree. Returns the exit code."""
    submitter = Submitter(plan_trials(tree), tree.folder, scheduler, _say)
    if dry_run:
        print(submitter.dry_run())
        return 0
    submitter.prepare()
    if not wait:
        _detach(submitter, scheduler, *words)
        return 0
    stops = signals_stop(lambda: submitter.stop_trials("cancel"), lambda: submitter.stop_trials("preempt"))
    try:
        with stops if submitter.is_foreground else contextlib.nullcontext():
            submitter.run()
    except KeyboardInterrupt:
        if not submitter.is_foreground:
            _say("\nThe live trials go on. Submit again to start the others, or use `launcher cancel`.")
        return 130
    status = submitter.folder.status()
    _say(f"\n{describe(status)}")
    return 0 if status.state == "succeeded" else 1


def _say(text: str) -> None:
    say(display.printable(text), sys.stdout)


def _detach(submitter: Submitter, scheduler: str, spec: str, *overrides: str) -> None:
    """Returns once the other process has frozen the code, and `status` and `cancel` find the sweep."""
    flags = [f"--scheduler={scheduler}", "--wait", *(f"--set={override}" for override in overrides)]
    before, nowhere = submitter.folder.record(), subprocess.DEVNULL
    command = [*PYTHON, "-m", "launcher", "submit", *flags, "--", spec]
    process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    while process.poll() is None and submitter.folder.record() == before:
        time.sleep(0.1)
    if process.returncode and submitter.folder.record() == before:
        raise FatalError("The sweep's process has ended at once. Submit with --wait to see why.")
    print(
        f"Process {process.pid} on this machine submits the trials of {submitter.folder.name} to {scheduler}"
    )
    print(f"Follow it with: launcher status {shlex.quote(spec)}")
