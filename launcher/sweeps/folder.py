"""A sweep's record in `<storage>/.sweeps/<name>`, and its state, which comes from its trials' folders."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import Field

from launcher.runs import finding, submitting
from launcher.runs.comparison import Compared, read_runs
from launcher.runs.status import brief_status
from launcher.schedulers import find_scheduler
from launcher.spec.model import is_sweep
from trainer.errors import ConfigError
from trainer.run.folder import SWEEPS, RunFolder, Submission, read_record
from trainer.run.liveness import is_present
from trainer.run.records import Record, State, Versioned
from trainer.storage import Storage, open_storage
from trainer.storage.parallel import parallel_map

_KEY, _CANCEL = "sweep.json", "cancel/mark"
_SECONDS_FOR_THE_SUBMITTER = 60.0


class SweepRecord(Versioned):
    """Only the submitter writes it."""

    scheduler: str
    trials: dict[str, dict[str, Any]]
    """The settings of each, by its run's name."""
    former: tuple[str, ...] = ()
    """Trials of earlier submits that the spec no longer has."""
    waiting: tuple[str, ...] = ()
    refused: dict[str, str] = Field(default={})
    """Why a trial could not be submitted."""
    submitter: dict[str, Any] | None = None
    """The process that submits the waiting trials, while it does."""

    @property
    def is_attended(self) -> bool:
        return self.submitter is not None and is_present(self.submitter)


class TrialStatus(Record):
    name: str
    state: State
    settings: dict[str, Any]
    error: str | None = None
    run: Compared | None = None
    """None until it has been submitted."""


class SweepStatus(Record):
    name: str
    state: State
    scheduler: str
    trials: tuple[TrialStatus, ...]
    unattended: bool
    """Trials are waiting, and no process is left to submit them."""


class SweepFolder:
    def __init__(self, runs: Storage, name: str) -> None:
        self.runs, self.name = runs, name
        self.storage = runs.child(SWEEPS).child(name)

    def record(self) -> SweepRecord | None:
        return read_record(self.storage, _KEY, SweepRecord)

    def write(self, record: SweepRecord) -> None:
        self.storage.write(_KEY, record.encode(), durable=False)

    def is_cancelled(self) -> bool:
        return bool(self.storage.list(_CANCEL.partition("/")[0]))

    def forget_cancel(self) -> None:
        self.storage.delete([_CANCEL])

    def keep_scores_of(self, names: Collection[str]) -> None:
        """So that no trial is halved for a rival that has been deleted, or is no longer in the spec."""
        kept = {f"scores/{name}.json" for name in names}
        self.storage.delete(entry.key for entry in self.storage.list("scores") if entry.key not in kept)

    def is_trial(self, submission: Submission) -> bool:
        """Another run may have a trial's name."""
        return submission.record.trial is not None and submission.record.trial.sweep == self.name

    def submissions(self) -> list[Submission]:
        """The latest of each trial that it has ever submitted."""
        found = parallel_map(RunFolder.latest_submission, self.folders(), threads=16)
        return [one for one in found if one and self.is_trial(one)]

    def folders(self) -> list[RunFolder]:
        """Of all trials that it has had, submitted or not."""
        record = self.record()
        return (
            [RunFolder(self.runs.child(name)) for name in (*record.trials, *record.former)] if record else []
        )

    def status(self) -> SweepStatus:
        record = self.record()
        assert record
        attended, cancelled = record.is_attended, self.is_cancelled()
        found = {run.name: run for run in read_runs(self.folders()) if run.sweep == self.name}
        trials = []
        for name, settings in record.trials.items():
            run, error = found.get(name), record.refused.get(name)
            if run and run.status.is_live:
                state, error = run.status.state, None
            elif name in record.waiting or not (run or error):
                state = "cancelled" if cancelled else "pending"
            else:
                failure = run and (run.status.refusal or run.status.error)
                error = error or (failure.message if failure else None)
                state = "failed" if error or not run else run.status.state
            trials.append(TrialStatus(name=name, state=state, settings=settings, error=error, run=run))
        states = {trial.state for trial in trials}
        is_live = attended or any(run.status.is_live for run in found.values())
        worst_first: tuple[State, ...] = ("failed", "cancelled", "preempted", "pending", "succeeded")
        return SweepStatus(
            name=self.name,
            state="running" if is_live else next(state for state in worst_first if state in states),
            scheduler=record.scheduler,
            trials=tuple(trials),
            unattended=not attended and not cancelled and bool(record.waiting),
        )

    def cancel(self) -> None:
        """Returns once the live trials have saved, and no further one can start."""
        self.storage.write(_CANCEL, b"")
        parallel_map(_cancel_if_live, self.submissions(), threads=64)
        deadline = time.monotonic() + _SECONDS_FOR_THE_SUBMITTER
        while (record := self.record()) and record.is_attended and time.monotonic() < deadline:
            time.sleep(0.2)


def find_sweep(reference: str) -> SweepFolder | None:
    """The sweep that a spec, or a name as for a run, stands for. A run of the same name comes first."""
    is_spec = finding.is_spec(reference)
    if is_spec and not is_sweep(Path(reference)):
        return None
    run = finding.find_run(reference)
    is_root = not run.name or run.location.endswith(":/")
    if is_root or (not is_spec and run.storage.folders("submissions")):
        return None
    if (sweep := SweepFolder(open_storage(run.location), run.name)).record():
        return sweep
    if is_spec:
        raise ConfigError(
            f"The sweep of {reference} has not begun. Start it with: launcher submit {reference}"
        )
    return None


def _cancel_if_live(submission: Submission) -> None:
    if brief_status(submission).is_live:
        submitting.cancel(submission, find_scheduler(submission.record.scheduler))
