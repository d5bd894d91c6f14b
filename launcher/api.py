"""Submits and follows runs from Python. It prints nothing, and leaves the calling process as it was."""

import math
import os
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from launcher.runs import submitting
from launcher.runs.status import RunStatus, brief_status, job_state, run_status
from launcher.schedulers import find_scheduler
from launcher.schedulers.base import Scheduler
from launcher.spec.model import Spec
from launcher.views.files import file_at
from trainer.config.reading.composing import compose
from trainer.config.reading.reader import read_tree
from trainer.errors import ConfigError, FatalError
from trainer.process.shadowing import PYTHON
from trainer.run.folder import RunFolder, Submission
from trainer.run.journal import read_history
from trainer.storage import StorageError, open_storage

_SECONDS_TO_WIND_UP = 30.0
_SECONDS_OF_OUTAGE = 600.0


class Run:
    """A run that has been submitted. It goes on without this process, and `Run(url)` finds it again."""

    name: str
    url: str
    notes: tuple[str, ...]
    """What `launcher submit` would have printed, such as warnings."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        """`url` is a folder, an `s3://` URL, or the name of a run in `runs/`."""
        listed = Path("runs", url)
        is_name = not Path(url, "submissions").is_dir() and (listed / "submissions").is_dir()
        self._hold(RunFolder(open_storage(os.fspath(listed if is_name else url))))

    def __repr__(self) -> str:
        return f"Run({self.url!r})"

    def status(self) -> RunStatus:
        """What `launcher status --json` has, as attributes."""
        submission = self._submission()
        return run_status(submission, self._scheduler_of(submission))

    def wait(self, timeout: float | None = None) -> RunStatus:
        """Until the run has ended, in whatever state. After `timeout` seconds it raises `TimeoutError`."""
        submission, answered = self._submission(), time.monotonic()
        scheduler, deadline = (
            self._scheduler_of(submission),
            math.inf if timeout is None else answered + timeout,
        )
        while True:
            try:
                if not (status := brief_status(submission, scheduler)).is_live:
                    break
                if handle := submission.handle():
                    list(scheduler.replace_bad_nodes(submission, handle))
                answered = time.monotonic()
            except StorageError:
                if time.monotonic() - answered > _SECONDS_OF_OUTAGE:
                    raise
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.name} has not ended within {timeout:g} s. It goes on.")
            time.sleep(0.1 if scheduler.foreground and not submission.storage.metered else 1.0)
        # The next run may need its devices, and after a failure the healthy workers still save.
        patience = _SECONDS_TO_WIND_UP + (status.state == "failed") * submission.config.recovery.grace_period
        deadline = min(time.monotonic() + patience, deadline)
        while time.monotonic() < deadline and _has_processes(submission, scheduler):
            time.sleep(0.1)
        return run_status(submission, scheduler)

    def history(self, kind: Literal["train", "validation"] | None = None) -> list[dict[str, Any]]:
        """The rows so far, by step. A `validation` row has `scores`, and a `train` row has `terms`."""
        return [row for row in read_history(self._folder.storage) if kind in (None, row["kind"])]

    def cancel(self) -> RunStatus:
        """Saves the run and stops it, if it is live."""
        submission = self._submission()
        if brief_status(submission, scheduler := self._scheduler_of(submission)).is_live:
            submitting.cancel(submission, scheduler)
        return self.status()

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        checkpoint: str | int = "last",
        format: Literal["safetensors", "huggingface"] = "safetensors",
        part: str = "model",
    ) -> Path:
        """Does what `launcher export` does, in a process of its own. Returns the path that it wrote."""
        target = Path(path) if format == "huggingface" else file_at(os.fspath(path), f"{part}.safetensors")
        options = {"output": target, "checkpoint": checkpoint, "format": format, "part": part}
        command = [*PYTHON, "-m", "launcher", "export", self.url, *(f"--{k}={v}" for k, v in options.items())]
        done = subprocess.run(
            command,
            env=os.environ | self._variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise (ConfigError if done.returncode == 2 else FatalError)(done.stderr.strip())
        return target

    def _hold(self, folder: RunFolder) -> None:
        self._folder, self.name, self.url, self.notes = folder, folder.name, folder.url, ()
        self._schedulers: dict[str, Scheduler] = {}
        self._variables: dict[str, str] = {}
        self._submission()

    def _submission(self) -> Submission:
        if (submission := self._folder.latest_submission()) is None:
            raise ConfigError(f"There is no run at {self.url}.")
        return submission

    def _scheduler_of(self, submission: Submission) -> Scheduler:
        if (name := submission.record.scheduler) not in self._schedulers:
            self._schedulers[name] = _quiet_scheduler(name)
        return self._schedulers[name]


def submit(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    scheduler: str = "local",
) -> Run:
    """Starts or resumes a run, and returns at once. One that has finished with these settings is returned.

    `spec` is a file, or a dict with its keys. `overrides` has values by dotted keys, as `--set` does.
    Mistakes raise `trainer.errors.ConfigError`.
    """
    values = {**(overrides or {}), **({} if name is None else {"name": name})}
    tree = compose(Spec, spec if isinstance(spec, Mapping) else Path(spec).expanduser(), list(values.items()))
    if tree.is_sweep:
        raise ConfigError(
            "A sweep is run by `launcher submit`. For one run of it, override `sweep` with None."
        )
    checked, backend = read_tree(Spec, tree), _quiet_scheduler(scheduler)
    submission = submitting.submit(checked, tree.folder, scheduler, backend, attached=False)
    if submission is None:
        # Its scores would pass for those of the settings that were asked for.
        if (finished := submitting.Finished.of(checked, tree.folder)).changed:
            raise ConfigError(str(finished))
        submission = finished.submission
    run = Run.__new__(Run)
    run._hold(submission.run)
    run._schedulers[scheduler], run._variables = backend, checked.s3.environment() | checked.secrets()
    run.notes = (*map(str, tree.warnings), *(backend.kept_notes or ()))
    return run


def _quiet_scheduler(name: str) -> Scheduler:
    scheduler = find_scheduler(name)
    scheduler.kept_notes = []
    return scheduler


def _has_processes(submission: Submission, scheduler: Scheduler) -> bool:
    """A standalone run's process may live on after its training."""
    try:
        return submission.record.scheduler != "standalone" and job_state(submission, scheduler).alive
    except (FatalError, StorageError):
        return False
