"""The files of a dataset. A submission lists them once, so one that is added meanwhile disturbs no join."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.storage import MissingObject, Storage
from trainer.streaming import settings
from trainer.streaming.files.outages import outlast
from trainer.streaming.files.patterns import find
from trainer.streaming.files.reading import File

log = logging.getLogger(__name__)

KINDS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
    ".txt": "text",
}
COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_OFTEN_NOTES = (".json", ".txt")
_FIRST_PATIENCE = 300.0
"""For a store that this run has never reached, since its address may be wrong."""


class Listing(NamedTuple):
    files: list[File]
    changes: dict[str, str]
    """By URL, since the run's first submission: `added`, `removed` or `rewritten`."""


def name_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def kind_of(file: File) -> str | None:
    name = file.url.lower()
    inner = name.removesuffix(_suffix(name)) if compression_of(file) and _suffix(name) != ".tgz" else name
    kind = KINDS.get(_suffix(inner))
    return None if inner != name and kind in ("parquet", "tokens") else kind


def compression_of(file: File) -> str | None:
    return COMPRESSIONS.get(_suffix(file.url))


def list_files(patterns: Sequence[str], kinds: Collection[str]) -> Listing:
    files: list[File] = []
    changes: dict[str, str] = {}
    for pattern in patterns:
        found = _agreed(pattern, kinds)
        files += found.files
        changes |= found.changes
    return Listing(list(dict.fromkeys(files)), changes)


def _agreed(pattern: str, kinds: Collection[str]) -> Listing:
    submission = settings.current().submission
    if submission is None:
        return Listing(_readable(pattern, kinds, 0), {})
    key = f"data/{name_of(pattern, sorted(kinds))}.json"
    first = _recorded(submission.run.storage, key, lambda: None)
    patience = math.inf if first else _FIRST_PATIENCE
    own = [] if is_url(pattern) else _readable(pattern, kinds, 0)
    frozen = submission.record.code and os.environ.get("LAUNCHER_CODE")
    if own and frozen and all(Path(file.url).is_relative_to(frozen) for file in own):
        return Listing(own, {})  # Each node has unpacked them anew, and in another place.
    files = _recorded(submission.storage, key, lambda: own or _readable(pattern, kinds, patience))
    first = first or _recorded(submission.run.storage, key, lambda: files)
    before, now = ({file.url: file.as_written for file in some} for some in (first, files))
    changes = {
        url: "added" if url not in before else "removed" if url not in now else "rewritten"
        for url in sorted(before | now)
        if before.get(url) != now.get(url)
    }
    # Nodes may have copies of a folder, with times of their own. The node check compares their content.
    listed = {file.as_written: file for file in files}
    return Listing(
        [listed.get(one.as_written, one) for one in own if one.url in now] or own or files, changes
    )


def _recorded(storage: Storage, key: str, otherwise: Callable[[], list[File] | None]) -> list[File]:
    """What the first worker to come has recorded there."""
    try:
        return [File(*one) for one in json.loads(outlast(lambda: storage.read(key), remote=storage.metered))]
    except MissingObject:
        if (files := otherwise()) is None:
            return []
    outlast(lambda: storage.create(key, json.dumps(files).encode()), remote=storage.metered)
    return _recorded(storage, key, otherwise)


def _readable(pattern: str, kinds: Collection[str], patience: float) -> list[File]:
    matched, is_loose = find(pattern, patience)
    files = [file for file in matched if kind_of(file) in kinds]
    notes = [file for file in files if _suffix(file.url) in _OFTEN_NOTES]
    if is_loose and (rest := [file for file in files if _suffix(file.url) not in _OFTEN_NOTES]):
        files = rest
        if sum(file.size for file in notes) > sum(file.size for file in rest):
            raise ConfigError(
                f"{pattern} holds both {notes[0].url} and {rest[0].url}, and either kind could be the data. "
                "Name the kind, as in /*.txt, or give a list of patterns."
            )
    others = sorted(set(matched) - set(files))
    if others and not (is_loose and files):
        suffixes = ", ".join(suffix for suffix, kind in KINDS.items() if kind in kinds)
        raise ConfigError(
            f"{others[0].url} is no kind of file that this dataset reads: {suffixes}. JSON, text and tar "
            "files may also end in .gz or .zst."
        )
    if others:
        log.warning(
            "%s: skipped %d files that do not look like data, such as %s", pattern, len(others), others[0].url
        )
    return files


def _suffix(url: str) -> str:
    return "." + url.rpartition(".")[2].lower()
