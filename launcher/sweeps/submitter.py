"""Keeps so many trials submitted, until all have ended. If its process is killed, another can take over."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from launcher.freezing.freezer import Frozen, freeze
from launcher.runs import settings, submitting
from launcher.runs.status import RunStatus, brief_status
from launcher.schedulers import find_scheduler
from launcher.schedulers.base import Scheduler
from launcher.spec.model import Spec
from launcher.sweeps.folder import SweepFolder, SweepRecord
from launcher.sweeps.trials import PlannedTrial
from launcher.views import display
from launcher.views.comparison import state_of
from launcher.views.waiting import follow
from trainer.config.units import number_of
from trainer.errors import ConfigError, FatalError
from trainer.run import admission
from trainer.run.folder import RunFolder, Submission
from trainer.run.liveness import RENEWAL_SECONDS, presence_of
from trainer.storage import StorageError, check_storage, open_storage
from trainer.storage.parallel import parallel_map


class Submitter:
    def __init__(
        self, trials: Sequence[PlannedTrial], workdir: Path, scheduler: str, say: Callable[[str], None]
    ) -> None:
        first = trials[0].spec
        assert first.sweep
        self._trials, self._workdir, self._scheduler_name, self._say = trials, workdir, scheduler, say
        self._parallel = min(first.sweep.parallel, len(trials))
        self.folder = SweepFolder(open_storage(first.storage, first.s3), trials[0].trial.sweep)
        self.is_foreground = find_scheduler(scheduler).foreground
        self._stop: Literal["cancel", "preempt"] | None = None
        self._record = SweepRecord(
            scheduler=scheduler, trials={t.spec.name: t.trial.settings for t in trials}
        )
        self._frozen: dict[object, Frozen] = {}
        self._free_slots = list(range(self._parallel))
        self._earlier: list[tuple[Submission | None, bool]] = []
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def dry_run(self) -> str:
        requests = (
            submitting.dry_run(one.spec, self._workdir, self._scheduler(0), attached=self.is_foreground)
            for one in self._trials
        )
        return "\n\n".join(
            f"# {one.spec.name}\n{text}" for one, text in zip(self._trials, requests, strict=True)
        )

    def prepare(self) -> None:
        """Refuses what would fail every trial. The code is frozen now, so that later trials get no edits."""
        check_storage(self.folder.storage)
        if (earlier := self.folder.record()) and earlier.is_attended:
            raise ConfigError(
                f"The sweep {self.folder.name} is being submitted by another process. Follow it with "
                "`launcher status`, or stop it with `launcher cancel`."
            )
        self._earlier = parallel_map(self._earlier_submission, self._trials, threads=16)
        for submission in (one for one, _ in self._earlier if one and not self.folder.is_trial(one)):
            raise ConfigError(
                f"{submission.run.url} has the name of a trial, but is no run of this sweep. "
                "Give the sweep another name."
            )
        scheduler = self._scheduler(0)
        for spec in (one.spec for one in self._trials):
            if (key := _code_of(spec)) not in self._frozen:
                settled = submitting.with_gpus(spec, scheduler)[0]
                scheduler.check(submitting.next_launch(settled, self._workdir, attached=self.is_foreground))
                self._frozen[key] = freeze(spec, self._workdir, nodes_see_workdir=scheduler.sees_workdir)
        self._pass_on_notes(scheduler)
        former = {*earlier.trials, *earlier.former} - self._record.trials.keys() if earlier else set()
        self._record = self._record.replace(former=tuple(sorted(former)))

    def run(self) -> None:
        live: list[tuple[PlannedTrial, Submission | None]] = []
        unfinished = []
        for planned, (submission, is_live) in zip(self._trials, self._earlier, strict=True):
            if is_live:
                live.append((planned, submission))
            elif not (submission and self._is_finished(planned, submission)):
                unfinished.append((planned, None))
        self._warn_of_other_code()
        self.folder.keep_scores_of([one.run.name for one, _ in self._earlier if one])
        self.folder.forget_cancel()
        self._record = self._record.replace(waiting=tuple(planned.spec.name for planned, _ in unfinished))
        done = len(self._trials) - len(live) - len(unfinished)
        self._say(
            f"Sweep {self.folder.name} on {self._scheduler_name}: {number_of(len(self._trials), 'trial')}, "
            f"{self._parallel} at a time. {done} have finished and {len(live)} are live."
        )
        with self._attending():
            parallel_map(lambda pair: self._see_through(*pair), [*live, *unfinished], self._parallel)

    def stop_trials(self, how: Literal["cancel", "preempt"]) -> None:
        """It only sets a flag, as a signal handler should. The live trials are told, and no other starts."""
        self._stop = how

    def _earlier_submission(self, planned: PlannedTrial) -> tuple[Submission | None, bool]:
        """Also whether it is live. One that cannot be read gets its error when its turn comes."""
        try:
            submission = RunFolder(self.folder.runs.child(planned.spec.name)).latest_submission()
        except FatalError:
            return None, False
        return submission, submission is not None and brief_status(submission).is_live

    def _is_finished(self, planned: PlannedTrial, submission: Submission) -> bool:
        if not admission.is_finished(submission, planned.spec.config()):
            return False
        if changed := settings.changes(submission.unless_refused(), planned.spec, self._workdir):
            self._say(
                f"WARNING: {planned.spec.name} has finished with other settings, and is not run again: "
                f"{settings.in_words(changed)}. To start afresh, give the sweep a new name, or delete it."
            )
        return True

    def _warn_of_other_code(self) -> None:
        pairs = zip(self._trials, self._earlier, strict=True)
        older = sum(
            one.record.code != self._frozen[_code_of(planned.spec)].code for planned, (one, _) in pairs if one
        )
        if older:
            self._say(
                f"WARNING: The code has changed since {older} of the trials were submitted. Those that are "
                "submitted now get the new code, and `launcher compare` shows which has which."
            )

    def _see_through(self, planned: PlannedTrial, submission: Submission | None) -> None:
        name = planned.spec.name
        with self._slot() as slot:
            try:
                scheduler = self._scheduler(slot, submission)
                if submission := submission or self._start(planned, scheduler):
                    status = follow(submission, scheduler, None, self._obeying(submission, scheduler))
                    self._say(f"{name} {_ending(status)}")
            except (FatalError, StorageError) as error:
                self._say(f"{name} failed: {error}")
                self._update(name, refusal=str(error))

    def _start(self, planned: PlannedTrial, scheduler: Scheduler) -> Submission | None:
        if self._stop or self.folder.is_cancelled():
            return None
        spec, attached = planned.spec, self.is_foreground
        frozen = self._frozen[_code_of(spec)]
        draft = submitting.draft(
            spec, self._workdir, self._scheduler_name, scheduler, attached=attached, frozen=frozen
        )
        self._pass_on_notes(scheduler)
        submission = draft and submitting.start(draft, scheduler, trial=planned.trial)
        self._update(spec.name)
        if submission:
            self._say(f"{spec.name} {'resumed' if submission.number > 1 else 'submitted'}")
            with contextlib.suppress(StorageError):
                if self.folder.is_cancelled():  # `cancel` has looked for live trials just before this one.
                    submitting.cancel(submission, scheduler)
        return submission

    def _obeying(self, submission: Submission, scheduler: Scheduler) -> Callable[..., None]:
        told = threading.Event()

        def obey(*_: object) -> None:
            if self._stop and not told.is_set() and (handle := submission.handle()):
                told.set()
                (scheduler.cancel if self._stop == "cancel" else scheduler.preempt)(submission, handle)

        return obey

    def _scheduler(self, slot: int, submission: Submission | None = None) -> Scheduler:
        scheduler = find_scheduler(submission.record.scheduler if submission else self._scheduler_name)
        scheduler.sweep_slot, scheduler.kept_notes = (slot, self._parallel), []
        return scheduler

    def _pass_on_notes(self, scheduler: Scheduler) -> None:
        """Each once, since most are the same for every trial."""
        for note in scheduler.kept_notes or ():
            if note not in self._said:
                self._said.add(note)
                self._say(note)

    @contextlib.contextmanager
    def _slot(self) -> Iterator[int]:
        slot = self._free_slots.pop(0)
        try:
            yield slot
        finally:
            self._free_slots.append(slot)

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        leaving = threading.Event()

        def renew() -> None:
            while not leaving.wait(RENEWAL_SECONDS):
                self._update()

        self._record = self._record.replace(submitter=presence_of(os.getpid()))
        self.folder.write(self._record)
        threading.Thread(target=renew, name="presence", daemon=True).start()
        try:
            yield
        finally:
            leaving.set()
            with self._lock:
                self._record = self._record.replace(submitter=None)
            self._update()

    def _update(self, handled: str = "", refusal: str | None = None) -> None:
        """A write that fails is made up for by the next."""
        with self._lock, contextlib.suppress(StorageError):
            record = self._record
            self._record = record.replace(
                waiting=tuple(name for name in record.waiting if name != handled),
                refused=record.refused | ({handled: refusal} if refusal else {}),
                submitter=record.submitter and presence_of(os.getpid()),
            )
            self.folder.write(self._record)


def _code_of(spec: Spec) -> object:
    """What decides which files are frozen."""
    return spec.entry_file, spec.config().entry_module, spec.code


def _ending(status: RunStatus) -> str:
    if error := status.refusal or status.error:
        return f"failed: {error}"
    step = "" if status.is_script else f" at step {status.step}"
    return f"{state_of(status)}{step}{': ' * bool(status.validation)}{display.scores(status.validation)}"
