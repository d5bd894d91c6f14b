"""From a spec to a job: the checks, the record in the run's folder, and the call to the scheduler."""

import contextlib
import os
import shlex
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from launcher.freezing.freezer import Frozen, freeze
from launcher.gpus import is_mig_slice, visible_gpus
from launcher.runs import settings
from launcher.runs.status import ask_scheduler
from launcher.schedulers.base import Launch, Scheduler
from launcher.spec.model import Spec
from trainer.config import Config
from trainer.errors import ConfigError, FatalError
from trainer.run import admission, code
from trainer.run.folder import RunFolder, Submission
from trainer.run.identity import RefusedChange
from trainer.run.liveness import presence_of, refuse_if_live, state_of_job
from trainer.run.records import Failure, Outcome, Parent, Submitted, Trial
from trainer.storage import StorageError, check_storage, open_storage
from trainer.storage.directory import volume


def dry_run(spec: Spec, workdir: Path, scheduler: Scheduler, *, attached: bool) -> str:
    return scheduler.render(next_launch(with_gpus(spec, scheduler)[0], workdir, attached=attached))


def with_gpus(spec: Spec, scheduler: Scheduler) -> tuple[Spec, str | None]:
    """The spec with `gpus: auto` settled, and a warning if it trains on CPUs where that may surprise."""
    resources = spec.resources
    if resources.gpus != "auto" and "gpus" in resources.model_fields_set:
        return spec, None
    gpus = scheduler.local_gpus()
    if resources.gpus != "auto":
        return spec, admission.idle_gpu_warning(spec, 0 if gpus is None else len(gpus or visible_gpus()))
    if gpus is None:
        return admission.settle_gpus(spec, 0), admission.AUTO_ON_A_CLUSTER
    each, reason = len(gpus) // resources.nodes.max, None
    if any(map(is_mig_slice, gpus)):
        each = min(each, 1)  # CUDA shows a process only one of them.
    if gpus and not each:
        reason = f"its {resources.nodes.max} nodes need a GPU each, and this machine has {len(gpus)}."
    elif not gpus and visible_gpus():
        reason = "this build of torch cannot use the machine's GPUs. Install its CUDA build."
    return admission.settle_gpus(spec, each), reason and f"WARNING: This run trains on CPUs, since {reason}"


def next_launch(spec: Spec, workdir: Path, *, attached: bool) -> Launch:
    """Writes nothing, and treats a storage that it cannot reach as empty."""
    run = RunFolder(open_storage(spec.run_url, spec.s3))
    try:
        previous, spec = run.latest_submission(), _resolved(spec, run)
    except StorageError:
        previous, spec = None, _resolved(spec, None)
    return Launch(spec, workdir, previous.number + 1 if previous else 1, attached)


def _resolved(spec: Spec, run: RunFolder | None) -> Spec:
    return spec.with_config(admission.resolve(spec.config(), run, spec.resources.most_workers))


class Draft(NamedTuple):
    """A submission that has passed the checks and whose code is stored, but is not admitted yet."""

    run: RunFolder
    previous: Submission | None
    record: Submitted
    launch: Launch


def draft(
    spec: Spec,
    workdir: Path,
    name: str,
    scheduler: Scheduler,
    *,
    attached: bool,
    frozen: Frozen | None = None,
) -> Draft | None:
    """None if the run has finished already. Without `frozen`, the code is frozen now."""
    run = RunFolder(open_storage(spec.run_url, spec.s3))
    check_storage(run.storage)
    previous = run.latest_submission()
    if previous:
        refuse_if_live(previous, ask_scheduler)
        for key in previous.damaged_records():
            scheduler.tell_user(f"WARNING: {run.url}/{key} is damaged, and is passed over.")
    spec, warning = with_gpus(spec, scheduler)
    is_finished = previous and admission.is_finished(previous, spec.config())
    try:
        spec = _resolved(spec, run)
    except RefusedChange as error:
        if is_finished:
            raise ConfigError(
                f"{run.url} has finished with other settings, which a fork cannot change either.\n"
                f"{error}\n{_afresh(run.url)}"
            ) from None
        raise
    if is_finished:
        return None
    for words in filter(None, (warning, admission.check_shards(spec.config()))):
        scheduler.tell_user(f"\n{words}\n")
    record = admission.next_record(previous, spec, name, workdir)
    launch = Launch(spec, workdir, record.number, attached)
    scheduler.check(launch)
    frozen = frozen or freeze(spec, workdir, nodes_see_workdir=scheduler.sees_workdir)
    _store_code(frozen, scheduler, run, previous)
    return Draft(run, previous, record.replace(code=frozen.code), launch)


def submit(
    spec: Spec, workdir: Path, name: str, scheduler: Scheduler, *, attached: bool
) -> Submission | None:
    """Starts or resumes the run. None if it has finished already."""
    drafted = draft(spec, workdir, name, scheduler, attached=attached)
    return drafted and start(drafted, scheduler)


def start(
    drafted: Draft, scheduler: Scheduler, *, parent: Parent | None = None, trial: Trial | None = None
) -> Submission:
    run, previous, record, launch = drafted
    origin = {"parent": parent or record.parent, "trial": trial or record.trial}
    record = record.replace(submitter=presence_of(os.getpid()), **origin)
    submission = admission.admit(run, previous, record)
    try:
        submission.set_handle(scheduler.submit(launch, submission))
    except BaseException as error:
        failure = Failure(kind="fatal", message=f"The submit failed: {str(error) or type(error).__name__}")
        with contextlib.suppress(StorageError):
            submission.end(Outcome(state="failed", error=failure))
        raise
    return submission


def _store_code(frozen: Frozen, scheduler: Scheduler, run: RunFolder, previous: Submission | None) -> None:
    code.store(run.storage, frozen.archive)
    if frozen.note:
        scheduler.tell_user(frozen.note)
    if previous and previous.record.code and previous.record.code.digest != frozen.code.digest:
        news = f"The code has changed since submission {previous.number}. The run goes on with the new code."
        scheduler.tell_user(news, warning=False)


class Finished(NamedTuple):
    """A run that a submit has found finished."""

    submission: Submission
    changed: dict[str, tuple[Any, Any]]
    """The settings that the submit would have given other values."""

    @classmethod
    def of(cls, spec: Spec, workdir: Path) -> Self:
        submission = RunFolder(open_storage(spec.run_url, spec.s3)).latest_submission()
        assert submission
        submission = submission.unless_refused()
        return cls(submission, settings.changes(submission, spec, workdir))

    def __str__(self) -> str:
        url, is_task = self.submission.run.url, isinstance(self.submission.config, Config)
        if not self.changed:
            more = "A longer train.duration extends it, unless it stopped early."
            return f"{url} has finished. {more if is_task else 'A new name runs it again.'}"
        lines = [
            f"{url} has finished with other settings, so nothing was started:",
            f"{settings.in_words(self.changed)}.",
            _afresh(url),
            f"To go on from a checkpoint of it, run: launcher fork {shlex.quote(url)} --name NEW --set ...",
        ]
        return "\n".join(lines if is_task else lines[:-1])


def _afresh(url: str) -> str:
    return f"To start afresh, pass --set name=NEW, or first run: launcher delete {shlex.quote(url)}"


def cancel(submission: Submission, scheduler: Scheduler) -> None:
    """Returns once the run has saved and its nodes are gone, or its grace period is well over."""
    try:
        submission.request(cancel=True)
    except StorageError as error:
        if not volume.lacked_room(error):
            raise
        scheduler.tell_user(f"{error}\nOnly its scheduler is told to stop the run.")
    try:
        _end_job(submission, scheduler)
    except FatalError as error:
        # Nodes obey the folder by themselves, and a cluster that is gone must not keep the run live for ever.
        patience = submission.config.recovery.grace_period
        scheduler.tell_user(f"{error}\nIts job may be left over. Any nodes get {patience:g} s to save.")
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not submission.outcome():
            time.sleep(0.2)
    try:
        submission.end(admission.abandoned_outcome(submission))
    except StorageError as error:
        if not volume.lacked_room(error):
            raise


def _end_job(submission: Submission, scheduler: Scheduler) -> None:
    if handle := submission.handle():
        scheduler.cancel(submission, handle)
    deadline = time.monotonic() + submission.config.recovery.grace_period + 30
    # A standalone run's process may live on after its training, and without a handle none can be seen.
    lingers = submission.record.scheduler == "standalone" or not handle
    if not handle and submission.progress() is None:
        return
    while time.monotonic() < deadline and state_of_job(submission, scheduler.status).alive:
        if lingers and submission.outcome():
            break
        time.sleep(0.2)
