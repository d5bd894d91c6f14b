"""The one call that an agent, or an engine's worker, makes before it runs a submission's code."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from components.preparation import setup_commands
from components.preparation.code_copy import CodeCopy, files_below
from components.preparation.scratch import claim, scratch_folder, sockets_kept_apart
from components.preparation.versions import check_version
from trainer.config.model import S3, Config
from trainer.config.values import is_url
from trainer.errors import ConfigError, FatalError
from trainer.process.shadowing import import_path
from trainer.run.catalog import Catalog
from trainer.run.code import PATH_VARIABLE
from trainer.run.folder import Submission
from trainer.storage.retry import retry_for

_restorers: list[Callable[[], None]] = []
"""One for each `prepare` that this process is within."""


@dataclass(frozen=True)
class Prepared:
    submission: Submission
    """The same one, with paths that hold on this node. Build the task from its `config`."""
    python: str
    """The interpreter that sees what `setup` installed."""
    scratch: Path
    """A private folder that is removed at the end."""


@contextlib.contextmanager
def prepare(
    submission: Submission,
    log: Callable[[str], None] = print,
    stopping: Callable[[], bool] = lambda: False,
    *,
    training: bool = True,
) -> Iterator[Prepared]:
    """Checks the version, unpacks the code, enters the working directory, applies `env` and runs `setup`.

    It changes this process's directory, environment and import path for good. A `FatalError` says why the
    node cannot get ready, and `Interrupted` that `stopping` turned true meanwhile.
    """
    if warning := check_version(submission):
        log(warning)
    record = submission.record
    os.environ.update(submission.config.env | {"LAUNCHER_RUN": submission.run.url})
    with contextlib.ExitStack() as stack:
        with _unpacking():
            scratch = stack.enter_context(scratch_folder())
            stack.enter_context(sockets_kept_apart())
            copy = CodeCopy(submission.run.storage, record.code, scratch / "code") if record.code else None
        # This node's way to the store is in its environment. The submitter's may not work from here.
        config = submission.config.model_copy(update={"s3": S3.inherited()})
        if copy and copy.entry:
            config = config.with_entry(copy.entry)
        if training and isinstance(config, Config):
            config = _with_reachable_weights(config, submission, copy)
        _enter(record.workdir, copy)
        commands, overlay = record.spec.get("setup"), scratch / "venv"
        made_by_setup: set[Path] = set()
        lost: set[Path] = set()  # Until all is back, since a try that fails may leave half a file.

        def set_up() -> str:
            if not commands:
                return sys.executable
            shutil.rmtree(overlay, ignore_errors=True)  # Or pip would take half a package for installed.
            before = _change_times(scratch)
            python = setup_commands.enter_overlay(overlay)
            for command in commands:
                setup_commands.run_command(command, log, stopping)
            setup_commands.import_from_overlay(overlay)
            made_by_setup.update(path for path, _ in _change_times(scratch) - before)
            return python

        def restore() -> None:
            lost.update(path for path in files if not os.path.lexists(path))
            if not lost:
                return
            log(f"Files in {scratch} have been deleted, so this node makes them again")
            needs_setup = not lost.isdisjoint(made_by_setup)
            with _unpacking():
                claim(scratch)
                if copy:
                    copy.unpack(None if needs_setup else lost)
            _enter(record.workdir, copy)
            if needs_setup:
                # The node's other workers may still have to save.
                with contextlib.suppress(setup_commands.Interrupted):
                    set_up()
            files[:] = files_below(scratch)
            lost.clear()

        python, files = set_up(), files_below(scratch)
        _restorers.append(restore)
        stack.callback(_restorers.remove, restore)
        yield Prepared(
            Submission(submission.run, record.replace(spec=record.spec | config.stored())), python, scratch
        )


def restore_files() -> None:
    """Makes again what `prepare` has made, if any of it has been deleted. Call it before each new worker."""
    for restore in _restorers:
        restore()


def _change_times(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.lstat().st_ctime_ns) for path in files_below(folder)}


@contextlib.contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(
            f"Cannot unpack the code on {socket.gethostname()}: {error}. "
            "Set TMPDIR to a writable folder with room."
        ) from error


def _enter(workdir: str, copy: CodeCopy | None) -> None:
    if copy:
        # A folder of the project that is on the path (by PYTHONPATH, or an editable install) is frozen too.
        entries = [Path(workdir, entry).resolve() for entry in import_path()]
        on_path = filter(None, (copy.find(str(entry)) for entry in entries))
        twins = dict.fromkeys([copy.home, *on_path, *copy.import_roots])
        os.environ.update({"LAUNCHER_CODE": str(copy.home), PATH_VARIABLE: os.pathsep.join(map(str, twins))})
    else:
        os.environ.update({"LAUNCHER_CODE": workdir, PATH_VARIABLE: ""})
    try:
        os.chdir(workdir if copy is None or copy.is_copy_of(workdir) else copy.home)
    except OSError as error:
        if copy is None:
            raise ConfigError(f"The run has no frozen code, and {workdir} is not here.") from error
        os.chdir(copy.home)


def _with_reachable_weights(config: Config, submission: Submission, copy: CodeCopy | None) -> Config:
    weights = config.train.init_from
    if not weights or is_url(weights) or os.access(weights, os.R_OK):
        return config
    if frozen := copy and copy.find(weights):
        return config.model_copy(update={"train": config.train.model_copy(update={"init_from": str(frozen)})})
    if retry_for(Catalog(submission.run.storage).newest, 60.0):  # A resume does not read it.
        return config
    raise ConfigError(
        f"train.init_from is {weights}, which {socket.gethostname()} cannot see. Put it in a bucket and give "
        "its s3:// URL, mount it at that path on every node, or keep it beside the spec and out of "
        ".gitignore, so that it is frozen with the code."
    )
