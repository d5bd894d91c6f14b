"""Submits what a run's folder holds: to resume that run, or to fork a new one from one of its checkpoints."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.freezing.freezer import Frozen
from launcher.runs import settings, submitting
from launcher.schedulers.base import Scheduler
from launcher.spec.model import Spec
from trainer.config import Config
from trainer.config.model import Train
from trainer.config.reading.composing import compose_stored
from trainer.config.reading.reader import read_tree
from trainer.config.reading.task_check import check_task
from trainer.config.tasks import split_task
from trainer.errors import ConfigError
from trainer.run import admission, code
from trainer.run.catalog import Catalog, Manifest, StoredObject
from trainer.run.folder import RunFolder, Submission
from trainer.run.identity import RefusedChange
from trainer.run.journal import encode_row, history_folder, read_history
from trainer.run.records import INHERITED, Parent
from trainer.storage import Storage, StorageError, open_storage
from trainer.storage.parallel import parallel_map

_PARALLEL_COPIES = 4
_LEFT_BY_A_KILLED_FORK = re.compile(
    r"code/\w{64}\.tar\.gz|(checkpoints/(step-\d+-g0-0|frozen)|history/00000000)/.*"
)


class Stored(NamedTuple):
    """A run's settings and code as they were submitted, with some `--set` values."""

    spec: Spec
    workdir: Path
    frozen: Frozen | None
    """None where the code is to be frozen anew."""


def stored_spec(
    submission: Submission,
    overrides: Sequence[str],
    secrets: Mapping[str, str],
    warn: Callable[[str], None],
    *,
    new_code: bool = False,
) -> Stored:
    """Secrets were not stored. Those that `secrets` lacks are taken from the environment."""
    record, run = submission.record, submission.run
    workdir = Path(record.workdir) if Path(record.workdir).is_dir() else Path.cwd()
    known = {name: os.environ[name] for name in record.secret_names if name in os.environ} | dict(secrets)
    # The folder may have been moved or copied since.
    values = record.spec | {"name": run.name, "storage": run.location}
    tree = compose_stored(Spec, values | {"env": record.spec.get("env", {}) | known}, workdir, overrides)
    if tree.is_sweep:
        raise ConfigError("A sweep needs a spec file. Give each run its values with --set.")
    spec = read_tree(Spec, tree)
    for warning in tree.warnings:
        warn(str(warning))
    if absent := sorted(set(record.secret_names) - spec.secrets().keys()):
        warn(
            f"{run.name} had the secrets {', '.join(absent)}, which are not stored. To pass them on, export "
            "them, or name the run by its spec."
        )
    same_entry = all(
        getattr(spec.config(), name) == getattr(submission.config, name)
        for name in ("entry_file", "entry_module")
    )
    frozen = None
    if record.code and same_entry and not new_code:
        frozen = Frozen(record.code, code.fetch(run.storage, record.code.digest))
    _check_arguments(spec, frozen)
    return Stored(spec, workdir, frozen)


def fork(
    parent: Submission, checkpoint: str, stored: Stored, name: str, scheduler: Scheduler, *, attached: bool
) -> Submission:
    """The fork gets copies, so it owes nothing to its parent's folder."""
    spec, catalog = stored.spec, Catalog(parent.run.storage)
    if not isinstance(parent.config, Config):
        raise ConfigError(
            f"{parent.run.url} runs a script, whose checkpoints are its own. A fork needs a task."
        )
    manifest = catalog.select(checkpoint)
    try:
        spec = spec.with_config(
            admission.resolve_against(spec.config(), manifest, spec.resources.most_workers)
        )
    except RefusedChange as error:
        raise error.for_a_fork_of(parent.run.url) from None
    changed = settings.changes(parent, spec, settings.home_of(parent) if stored.frozen else stored.workdir)
    origin = Parent(url=parent.run.url, step=manifest.step, changed=tuple(changed))
    assert spec.train
    _refuse_idle_changes(origin, parent, spec.train)
    storage = open_storage(spec.run_url, spec.s3)
    if storage.url == parent.run.url:
        raise ConfigError(f"The fork needs another name than {parent.run.name}.")
    _make_room(storage, origin)
    draft = submitting.draft(spec, stored.workdir, name, scheduler, attached=attached, frozen=stored.frozen)
    assert draft
    try:
        _inherit(catalog, manifest, storage)
    except BaseException:
        with contextlib.suppress(StorageError):
            storage.delete_all()
        raise
    return submitting.start(draft, scheduler, parent=origin)


def _refuse_idle_changes(origin: Parent, parent: Submission, train: Train) -> None:
    """The workers refuse those that only the task can tell."""
    if "train.init_from" in origin.changed:
        raise ConfigError("A fork has its parent's weights, so train.init_from would have no effect.")
    progress = parent.run.last_progress()
    is_at_the_end = progress is not None and progress.total_steps == origin.step
    if (
        is_at_the_end
        and origin.changed
        and "train.duration" not in origin.changed
        and not train.allow_new_data
    ):
        raise ConfigError(origin.without_steps(origin.step))


def _make_room(storage: Storage, origin: Parent) -> None:
    run = RunFolder(storage)
    if earlier := run.latest_submission():
        outcome, was = earlier.outcome(), earlier.record.parent
        is_same_start = was is not None and (was.url, was.step) == (origin.url, origin.step)
        if not (is_same_start and outcome and outcome.state == "failed") or run.last_progress():
            raise ConfigError(
                f"{run.url} exists already. Choose another name, or resume that run with: "
                f"launcher submit {shlex.quote(run.url)}"
            )
        # It has failed before its first step, and so holds nothing but copies.
    elif not all(_LEFT_BY_A_KILLED_FORK.fullmatch(entry.key) for entry in storage.list()):
        raise ConfigError(f"{run.url} holds files of something else. Choose another name.")
    storage.delete(entry.key for entry in storage.list())


def _inherit(catalog: Catalog, manifest: Manifest, storage: Storage) -> None:
    """The checkpoint, the best ones before it that are still kept, and the history up to it."""
    best_steps = set(manifest.best.values()) - {manifest.step}
    earlier = [one for one in reversed(catalog.committed()) if one.step in best_steps and one < manifest.id]
    copies = list[Manifest]()
    for original in [*{one.step: one for one in catalog.readable(earlier)}.values(), manifest]:
        # The parent's hours are not the fork's.
        copy = original.replace(generation=INHERITED, serial=0, ledger=None).sealed()

        def copy_object(stored: StoredObject, original: Manifest = original, copy: Manifest = copy) -> None:
            catalog.read_object(original.id, stored, buffer := memoryview(bytearray(stored.size)))
            storage.write(copy.id.key_of(stored.name), buffer)

        copied = {one.id.key_of(stored.name) for one in copies for stored in one.objects}
        new = [stored for stored in original.objects if copy.id.key_of(stored.name) not in copied]
        parallel_map(copy_object, new, _PARALLEL_COPIES)
        copies.append(copy)
    rows = [row for row in read_history(catalog.storage) if row["step"] <= manifest.step]
    storage.write(f"{history_folder(INHERITED)}/000000.jsonl", b"".join(map(encode_row, rows)))
    for copy in reversed(copies):
        storage.write(copy.id.manifest_key, copy.encode())


def _check_arguments(spec: Spec, frozen: Frozen | None) -> None:
    """Against the code that will run, which may no longer be what the spec's folder holds."""
    if not spec.task:
        return
    with tempfile.TemporaryDirectory() as scratch:
        task = spec.task
        if frozen and frozen.code.entry:
            file = Path(scratch, Path(frozen.code.entry).relative_to(frozen.code.root))
            code.unpack(frozen.archive, Path(scratch), only={file})
            task = f"{file}:{split_task(task)[1]}"
        if problems := list(check_task(task, spec.args)):
            raise ConfigError("\n".join(map(str, problems)))
