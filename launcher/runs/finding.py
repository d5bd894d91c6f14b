"""From what a user types for a run (a spec file, a folder, a URL or a name) to that run."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.spec.model import is_sweep, load_spec, locate_run, locate_storage
from trainer.config.model import S3
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.folder import SWEEPS, RunFolder, Submission
from trainer.storage import Storage, StorageError, open_storage

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_SPECS_NEARBY = ("*.y*ml", "conf*/*.y*ml")


def is_spec(reference: str) -> bool:
    return not is_url(reference) and os.path.isfile(reference)  # noqa: PTH113 (Path's raises on a long name)


def find_run(reference: str, overrides: Sequence[str] = ()) -> RunFolder:
    """Where the run is, or would be. `overrides` may give a spec another name or storage."""
    if is_spec(reference):
        return RunFolder(_entered(*locate_run(Path(reference), overrides)))
    as_path = open_storage(reference)
    if not _NAME.fullmatch(reference) or Path(reference, "submissions").is_dir():
        return RunFolder(as_path)
    storage = _storage_with(reference)
    return RunFolder(storage.child(reference) if storage else as_path)


def find_submission(reference: str, overrides: Sequence[str] = ()) -> Submission:
    run = find_run(reference, overrides)
    if is_spec(reference) and is_sweep(Path(reference), overrides):
        raise ConfigError(f"{reference} is a sweep. Name one of its trials, which `launcher status` shows.")
    if submission := run.latest_submission():
        return submission.unless_refused()
    if is_spec(reference):
        raise ConfigError(f"There is no run at {run.url} yet. Start it with: launcher submit {reference}")
    refuse_if_sweep(run)
    raise ConfigError(
        f"{reference} is neither a spec file nor a run's folder or name. `launcher list` shows runs."
    )


def refuse_if_sweep(run: RunFolder) -> None:
    name, is_bucket = run.name, run.location.endswith(":/")
    if _NAME.fullmatch(name) and not is_bucket and open_storage(run.location).list(f"{SWEEPS}/{name}"):
        raise ConfigError(
            f"{name} is a sweep. Name one of its trials, which `launcher status` shows, or submit its spec."
        )


def secrets_of(reference: str, overrides: Sequence[str] = ()) -> dict[str, str]:
    """A run's folder has none."""
    return load_spec(Path(reference), overrides).secrets() if is_spec(reference) else {}


def find_storage(reference: str) -> Storage:
    """A storage location, or a spec's."""
    return _entered(*locate_storage(Path(reference))) if is_spec(reference) else open_storage(reference)


def _entered(url: str, s3: S3) -> Storage:
    os.environ.update(s3.environment())  # For the processes that a command starts, too.
    return open_storage(url)


def _storage_with(name: str) -> Storage | None:
    """`runs/` here, which a bare `list` shows. Otherwise the storage of a spec nearby."""

    def has_it(storage: Storage) -> bool:
        with contextlib.suppress(StorageError):
            return bool(storage.folders(f"{name}/submissions") or storage.list(f"{SWEEPS}/{name}"))
        return False

    if has_it(here := open_storage("runs")):
        return here
    nearby = dict(_storages_nearby())
    found = [url for url, s3 in nearby.items() if has_it(open_storage(url, s3).impatient())]
    if len(found) > 1:
        raise ConfigError(
            f"{name} may be {' or '.join(f'{url}/{name}' for url in found)}. Give the whole path."
        )
    return _entered(found[0], nearby[found[0]]) if found else None


def _storages_nearby() -> Iterator[tuple[str, S3]]:
    for path in sorted(path for pattern in _SPECS_NEARBY for path in Path().glob(pattern)):
        with contextlib.suppress(ConfigError):  # Many a YAML file is no spec.
            yield locate_storage(path)
