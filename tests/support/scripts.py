"""Runs of `tasks/plain_script.py`."""

import shutil

from tests.support.runs import PROBE

SCRIPT = PROBE.with_name("plain_script.py")


def as_script(run, *arguments, source=None):
    """Turns a `Run` of the probe into one of the script, or of `source`."""
    target = run.path.with_name("train.py")
    target.write_text(source) if source else shutil.copy(SCRIPT, target)
    run.spec = {
        key: value for key, value in run.spec.items() if key not in ("task", "args", "train", "logging")
    }
    run.change(script=["train.py", str(run.notes), *arguments])
    return run
