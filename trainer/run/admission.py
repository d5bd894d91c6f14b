"""Decides what a new submission of a run would be, before anything is written."""

import os
from typing import TypeVar

from trainer.config import Config
from trainer.config.model import RunConfig
from trainer.config.units import number_of
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog, Manifest
from trainer.run.folder import RunFolder, Submission
from trainer.run.identity import accept_changes, settle_micro_batch, spec_identity
from trainer.run.records import Failure, Outcome, Submitted
from trainer.storage.directory import volume
from trainer.version import own_version

C = TypeVar("C", bound=RunConfig)

VANISHED = Failure(kind="lost", message="All its processes are gone, and none recorded why.")
DISK_WAS_FULL = "The run's disk was full when it ended, so its last steps and records could not be written."
AUTO_ON_A_CLUSTER = (
    "WARNING: This run trains on CPUs, since `gpus: auto` asks a cluster for none. "
    "Set resources.gpus to the number that a node needs."
)


def resolve(config: C, run: RunFolder | None, most_workers: int) -> C:
    """Fixes the micro-batch size, and refuses what contradicts the run's checkpoints."""
    return resolve_against(config, Catalog(run.storage).newest() if run else None, most_workers)


def resolve_against(config: C, checkpoint: Manifest | None, most_workers: int) -> C:
    saved = checkpoint.identity if checkpoint else None
    if not isinstance(config, Config):
        if saved:
            raise ConfigError(
                f"{config.run_url} holds the checkpoints of a task, which a script cannot resume. "
                "Give the run a new name."
            )
        return config
    size = settle_micro_batch(config, saved, most_workers)
    config = config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_size": size})})
    if saved:
        now = spec_identity(config)
        accept_changes({name: saved.get(name, value) for name, value in now.items()}, now, config.train)
    return config


def settle_gpus(config: C, available: int) -> C:
    """Turns `gpus: auto` into a number, given how many GPUs each node can have."""
    resources = config.resources
    if resources.gpus != "auto":
        return config
    gpus = min(available, resources.workers or available)
    workers = resources.workers and (gpus or resources.workers)
    settled = resources.model_copy(update={"gpus": gpus, "workers": workers})
    return config.model_copy(update={"resources": settled})


def idle_gpu_warning(config: RunConfig, visible: int) -> str | None:
    """For a spec that leaves `gpus` out, beside GPUs. Who writes 0 means it."""
    if not visible or "gpus" in config.resources.model_fields_set:
        return None
    return (
        f"WARNING: This run trains on CPUs, although this machine has {number_of(visible, 'GPU')}. "
        "Set `resources.gpus: auto` to train there, or `resources.gpus: 0` to silence this."
    )


def check_shards(config: RunConfig) -> str | None:
    """Returns a warning if the run has no second copy of its state."""
    if config.resources.gpus == "auto" and not config.resources.workers:
        return None  # Only a submit knows how many workers that gives.
    shards, workers = config.train.shards if isinstance(config, Config) else 1, config.resources.most_workers
    if shards > workers:
        raise ConfigError(
            f"train.shards is {shards}, but resources gives at most {number_of(workers, 'worker')}. "
            "Lower it, or raise resources.nodes, resources.gpus or resources.workers."
        )
    if shards == 1 or workers >= 2 * shards:
        return None
    return (
        f"WARNING: {workers} workers hold only one copy of {shards} shards, so this run has no redundancy. "
        "If a worker dies without notice, the run goes back to its last checkpoint. "
        f"With {2 * shards} workers it would lose no step."
    )


def is_finished(previous: Submission, config: RunConfig) -> bool:
    """Whether the run has succeeded, and `config` is known to ask for nothing more."""
    previous = previous.unless_refused()
    outcome = previous.outcome()
    if not outcome or outcome.state != "succeeded":
        return False
    if outcome.progress and outcome.progress.stopped_early:
        return True
    if not isinstance(config, Config) or not isinstance(previous.config, Config):
        return isinstance(config, Config) == isinstance(previous.config, Config)
    done, asked = previous.config.train.duration, config.train.duration
    return asked.unit == done.unit and asked.amount <= done.amount


def next_record(
    previous: Submission | None, config: RunConfig, scheduler: str, workdir: os.PathLike[str]
) -> Submitted:
    trial = previous and previous.record.trial
    return Submitted(
        number=previous.number + 1 if previous else 1,
        scheduler=scheduler,
        spec=config.stored(),
        workdir=os.fspath(workdir),
        version=own_version(),
        inode=volume.inode(config.run_url),
        secret_names=tuple(config.secrets()),
        parent=previous and previous.record.parent,
        trial=trial and trial.replace(halving=None),  # Who resumes a trial by hand wants it to go on.
    )


def admit(run: RunFolder, previous: Submission | None, record: Submitted) -> Submission:
    """Adds the submission. The one before gets an outcome, which also ends any straggler of it."""
    submission = run.add_submission(record)
    if previous:
        previous.end(abandoned_outcome(previous))
    return submission


def conclude(submission: Submission, reason: Failure | None = None) -> Outcome:
    """The outcome of a submission whose processes are gone: the one that they recorded, or else a new one."""
    submission.end(abandoned_outcome(submission, reason))
    outcome = submission.outcome()
    assert outcome
    return outcome


def abandoned_outcome(submission: Submission, reason: Failure | None = None) -> Outcome:
    """What became of a submission whose processes are gone and left no outcome."""
    progress = submission.progress()
    if submission.requests().cancel:
        return Outcome(state="cancelled", progress=progress)
    if progress and progress.activity == "preempted":
        return Outcome(state="preempted", progress=progress)
    if submission.ended_on_a_full_disk():
        reason = Failure(kind="lost", message=DISK_WAS_FULL)
    # A crash that the run has since got past is not what ended it.
    reached = progress.step if progress else 0
    crashes = (failure for failure in submission.failures() if (failure.step or 0) >= reached)
    return Outcome(state="failed", error=next(crashes, reason or VANISHED), progress=progress)
