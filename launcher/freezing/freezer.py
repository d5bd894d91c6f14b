"""Packs the selected files into the same bytes wherever and whenever they are packed."""

import io
import itertools
import os
import tarfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.freezing.ignore_rules import IgnoreRules
from launcher.freezing.project import ImportRoot, import_roots
from launcher.freezing.selection import Selection, may_hold_secrets
from launcher.spec.model import Spec
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.code import digest_of
from trainer.run.records import FrozenCode

_SMALLEST_COST = 4096
"""What any file counts for, as it does on a disk. So the limit also bounds how many there are."""
_MOST_SURVEYED = 200_000


@dataclass(frozen=True)
class Frozen:
    code: FrozenCode
    archive: bytes
    note: str | None = None
    """What the user should be told."""


def freeze(spec: Spec, workdir: Path, *, nodes_see_workdir: bool) -> Frozen:
    """Writes nothing. Nodes that see the spec's folder can do without its data, if that is too big."""
    home, limit = workdir.resolve(), spec.code.max_size
    entry = _real_entry(spec.entry_file, home)
    folders = [home, *([entry.parent] if entry and not entry.is_relative_to(home) else [])]
    storage = None if is_url(spec.storage) else Path(spec.storage).resolve()
    selection = Selection(storage, IgnoreRules().with_patterns(home, spec.code.ignore))
    note = None
    files = _fitting(limit, _files(selection, folders))
    if files is None and nodes_see_workdir:
        selection = replace(selection, only_sources=True)
        files = _fitting(limit, _files(selection, folders))
        note = (
            f"{home} holds more than code.max_size ({_size(limit)}), so only its source files are frozen, "
            "and the rest is read in place. Listing your data in .gitignore ends this notice."
        )
    if files is None:
        raise ConfigError(_refusal(limit, Path(os.path.commonpath(folders)), _survey(selection, folders)))
    project = import_roots(home, entry, spec.config().entry_module)
    if (with_project := _with_project(limit, selection, files, project)) is None:
        note = (
            f"The packages in {project[0].folder} do not fit in code.max_size ({_size(limit)}), so they are "
            "not frozen, and an edit to them reaches this run. Raise that, or list some under code.ignore."
        )
        with_project, project = files, []
    root = Path(os.path.commonpath([*folders, *(one.folder for one in project)]))
    archive = _pack(root, with_project | ({entry} if entry else set()), spec.secrets())
    code = FrozenCode(
        digest=digest_of(archive),
        root=str(root),
        home=str(home),
        entry=entry and str(entry),
        import_roots=tuple(str(one.folder) for one in project if one.goes_on_path),
    )
    return Frozen(code, archive, note)


def _with_project(
    limit: int, selection: Selection, files: set[Path], project: list[ImportRoot]
) -> set[Path] | None:
    """With the data inside its packages if that fits, and otherwise with their source files alone."""
    if not project:
        return files
    room = limit - sum(max(path.stat().st_size, _SMALLEST_COST) for path in files if path.exists())
    sources = replace(selection, only_sources=True)
    for chosen in (selection, sources):
        found = (
            pair
            for root in project
            for pair in itertools.chain(
                chosen.files(root.folder, root.names), sources.files(root.folder, root.loose)
            )
        )
        if (more := _fitting(room, _costs(found, apart_from=files))) is not None:
            return files | more
    return None


def _real_entry(entry: Path | None, home: Path) -> Path | None:
    """A linked file imports the neighbours of its target, as it does under `python file.py`."""
    if entry is None or (entry.is_relative_to(home) and not entry.is_symlink()):
        return entry
    return entry.resolve()


def _files(selection: Selection, folders: list[Path]) -> Iterator[tuple[Path, int]]:
    return _costs(pair for folder in folders for pair in selection.files(folder))


def _costs(
    sizes: Iterable[tuple[Path, int]], apart_from: Set[Path] = frozenset()
) -> Iterator[tuple[Path, int]]:
    seen = set(apart_from)
    for path, size in sizes:
        if path not in seen:
            seen.add(path)
            yield path, max(size, _SMALLEST_COST)


def _fitting(limit: int, costs: Iterable[tuple[Path, int]]) -> set[Path] | None:
    files = set()
    for path, size in costs:
        if (limit := limit - size) < 0:
            return None
        files.add(path)
    return files


def _survey(selection: Selection, folders: list[Path]) -> dict[Path, int]:
    return dict(pair for pair, _ in zip(_files(selection, folders), range(_MOST_SURVEYED), strict=False))


def _refusal(limit: int, root: Path, sizes: dict[Path, int]) -> str:
    files = Counter({path.relative_to(root): size for path, size in sizes.items()})
    folders: Counter[str] = Counter()
    for path, size in files.items():
        if len(path.parts) > 1:
            folders[f"{path.parts[0]}/"] += size
    biggest = [*folders.most_common(3), *files.most_common(5)]
    total = f"{'over ' if len(sizes) == _MOST_SURVEYED else ''}{_size(files.total())}"
    return "\n".join(
        [
            f"The code in {root} is too big to freeze: {total}, and code.max_size is {_size(limit)}. "
            "The biggest:",
            *(f"{_size(size):>12}  {name}" for name, size in sorted(biggest, key=lambda pair: -pair[1])),
            "List what is not code in .gitignore or under code.ignore, and let the nodes read data from a "
            "volume or a bucket. To send it all along, raise code.max_size.",
        ]
    )


def _pack(root: Path, files: set[Path], secret_names: Collection[str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for path in sorted(files):
            try:
                data, executable = path.read_bytes(), path.stat().st_mode & 0o100
            except FileNotFoundError:
                continue
            except OSError as error:
                raise ConfigError(
                    f"Cannot freeze {path}: {error.strerror}. Make it readable, or list it in .gitignore."
                ) from error
            if not may_hold_secrets(path, data, secret_names):
                member = tarfile.TarInfo(path.relative_to(root).as_posix())
                member.size, member.mode = len(data), 0o755 if executable else 0o644
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
