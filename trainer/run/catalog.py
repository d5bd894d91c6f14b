"""Which checkpoints a run has, and which of them stay."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import ConfigDict

from trainer.errors import CheckpointError, ConfigError
from trainer.run.folder import DamagedRecord, read_record
from trainer.run.records import Ledger, Record, Scores, Versioned
from trainer.storage import MissingObject, Storage

FROZEN = "frozen"
"""The folder, beside the checkpoints, of the objects that they share. Retention never touches it."""
CHECKPOINTS_LISTED_PER_SAVE = 10
"""On average, however many a run keeps."""


class CheckpointId(NamedTuple):
    """Sorts by generation first: what the live group saved is newer than anything of a stale one."""

    generation: int
    step: int
    serial: int = 0
    """Tells apart saves of one step, such as before and after its validation."""

    @property
    def folder(self) -> str:
        return f"checkpoints/step-{self.step:09d}-g{self.generation}-{self.serial}"

    @property
    def manifest_key(self) -> str:
        return f"{self.folder}/manifest.json"

    def key_of(self, name: str) -> str:
        """Of one of its objects."""
        return f"checkpoints/{name}" if name.startswith(f"{FROZEN}/") else f"{self.folder}/{name}"

    @classmethod
    def of_key(cls, key: str) -> Self | None:
        match = re.match(r"checkpoints/step-(\d+)-g(\d+)-(\d+)/", key)
        return cls(int(match[2]), int(match[1]), int(match[3])) if match else None


class StoredObject(Record):
    name: str
    size: int
    sha256: str

    @property
    def is_first(self) -> bool:
        return self.name == "shard-00000.safetensors"

    @property
    def part(self) -> tuple[int, int] | None:
        """Which shard of a sharded state it has rows of, and of how many."""
        match = re.match(r"part-(\d+)-of-(\d+)-", self.name)
        return (int(match[1]), int(match[2])) if match else None


class Manifest(Versioned):
    model_config = ConfigDict(extra="allow")  # Keys that a later version adds count in the checksum.

    generation: int
    step: int
    serial: int
    time: float
    permanent: bool
    best: dict[str, int]
    """The step of each tracked score's best value, as of this checkpoint."""
    validation: Scores
    """The scores of this very step, if it was validated."""
    identity: dict[str, Any]
    objects: tuple[StoredObject, ...]
    checksum: str = ""
    """Over the other keys, so that an altered manifest is noticed like an altered shard."""

    @property
    def id(self) -> CheckpointId:
        return CheckpointId(self.generation, self.step, self.serial)

    @property
    def size(self) -> int:
        return sum(stored.size for stored in self.objects)

    @property
    def object_keys(self) -> set[str]:
        """Those in its own folder."""
        return {key for stored in self.objects if CheckpointId.of_key(key := self.id.key_of(stored.name))}

    @property
    def frozen(self) -> dict[str, int]:
        """The size of each object that it shares with other checkpoints, by its signature."""
        return dict((self.model_extra or {}).get("frozen_sizes", {}))

    @property
    def ledger(self) -> Ledger | None:
        """An extra key, since a declared one would change the checksum of a manifest without it."""
        saved = (self.model_extra or {}).get("ledger")
        return Ledger.model_validate(saved) if saved else None

    @property
    def is_unaudited(self) -> bool:
        """The run audits, and had to save this step without, as for a preemption."""
        return bool((self.model_extra or {}).get("unaudited"))

    def with_ledger(self, ledger: Ledger) -> Self:
        return self.replace(ledger=ledger.model_dump())

    def sealed(self) -> Self:
        facts = self.model_dump(mode="json", exclude={"checksum", "format"}, exclude_unset=True)
        return self.replace(checksum=hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest())


class Damaged(CheckpointError):
    """One checkpoint is not what was written; an older one may serve."""


class Catalog:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._manifests: dict[CheckpointId, Manifest] = {}
        self._left_by_pruning: dict[CheckpointId, list[str]] = {}
        self._next_sweep = (0, 0)
        """The generation of the last sweep, and the serial number at which another is due."""

    def committed(self) -> list[CheckpointId]:
        """The checkpoints that have a manifest, newest first."""
        return [found for found, keys in self.contents().items() if found.manifest_key in keys]

    def contents(self, folder: str = "checkpoints") -> dict[CheckpointId, list[str]]:
        """The keys in each checkpoint's folder, committed or not, newest first."""
        keys: dict[CheckpointId, list[str]] = {}
        for entry in self.storage.list(folder):
            if found := CheckpointId.of_key(entry.key):
                keys.setdefault(found, []).append(entry.key)
        return dict(sorted(keys.items(), reverse=True))

    def manifest(self, checkpoint: CheckpointId) -> Manifest:
        if checkpoint not in self._manifests:
            try:
                manifest = read_record(self.storage, checkpoint.manifest_key, Manifest)
            except DamagedRecord as error:
                raise Damaged(f"{checkpoint.manifest_key} is broken") from error
            if manifest is None:
                raise Damaged(f"{checkpoint.manifest_key} is missing")
            if manifest.id != checkpoint or manifest.checksum != manifest.sealed().checksum:
                raise Damaged(f"{checkpoint.manifest_key} was altered")
            self._manifests[checkpoint] = manifest
        return self._manifests[checkpoint]

    def readable(self, checkpoints: Iterable[CheckpointId]) -> Iterable[Manifest]:
        for checkpoint in checkpoints:
            try:
                yield self.manifest(checkpoint)
            except Damaged:
                continue

    def newest(self) -> Manifest | None:
        return next(iter(self.readable(self.committed())), None)

    def select(self, which: str) -> Manifest:
        """The checkpoint that a user means by `last`, `best`, `best:SCORE` or a step."""
        committed = self.committed()
        if not committed:
            raise ConfigError(f"{self.storage.url} has no checkpoint.")
        if which == "last":
            return self.manifest(committed[0])
        if which.partition(":")[0] == "best":
            step = _best_step(self.manifest(committed[0]), which.partition(":")[2])
        elif which.isdecimal():
            step = int(which)
        else:
            raise ConfigError(f"'{which}' names no checkpoint. Use last, best, best:SCORE or a step.")
        for checkpoint in committed:
            if checkpoint.step == step:
                return self.manifest(checkpoint)
        steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in committed})))
        raise ConfigError(f"There is no checkpoint of step {step}. The run has steps {steps}.")

    def read_object(self, checkpoint: CheckpointId, stored: StoredObject, buffer: memoryview) -> None:
        key = checkpoint.key_of(stored.name)
        try:
            size = self.storage.read_into(key, buffer)
        except MissingObject as error:
            raise Damaged(f"{key} is missing") from error
        if size != stored.size:
            raise Damaged(f"{key} has {size} bytes instead of {stored.size}")
        if hashlib.sha256(buffer).hexdigest() != stored.sha256:
            raise Damaged(f"{key} does not match its checksum")

    def frozen_objects(self, sizes: Mapping[str, int]) -> list[StoredObject]:
        """Those with these signatures that are there, and of full size."""
        found = {}
        for entry in self.storage.list(f"checkpoints/{FROZEN}") if sizes else ():
            match = re.fullmatch(rf"checkpoints/({FROZEN}/(\w+)-(\w+)\.safetensors)", entry.key)
            if match and sizes.get(match[2]) == entry.size:
                found[match[2]] = StoredObject(name=match[1], size=entry.size, sha256=match[3])
        return list(found.values())

    def discard_unaudited(self, generation: int) -> int:
        """After that generation has failed an audit. Returns the step of the newest checkpoint that stays."""
        contents = {found: keys for found, keys in self.contents().items() if found.generation <= generation}
        manifests = list(
            self.readable(found for found, keys in contents.items() if found.manifest_key in keys)
        )
        spoiled = [one.id for one in itertools.takewhile(lambda one: one.is_unaudited, manifests)]
        if spoiled and len(spoiled) == len(manifests):
            raise CheckpointError(
                "An audit has failed, and the faulty node may have spoiled all of the run's checkpoints, "
                "since none is of an audited step. To start from zero, give the run a new name or delete "
                f"{self.storage.url}."
            )
        self.storage.delete(found.manifest_key for found in spoiled)
        self.storage.delete(key for found in spoiled for key in contents[found])
        return manifests[len(spoiled)].step if manifests else 0

    def prune(self, newest: CheckpointId, keep: int) -> None:
        """Deletes what `newest` makes needless. Nothing newer is touched, so a stale writer does no harm."""
        sweeping = newest.generation != self._next_sweep[0] or newest.serial >= self._next_sweep[1]
        known = self.contents() if sweeping else self.contents(newest.folder) | self._left_by_pruning
        contents = {found: keys for found, keys in known.items() if found <= newest}
        committed = [found for found, keys in contents.items() if found.manifest_key in keys]
        manifests = list(self.readable(committed))
        if not manifests or manifests[0].id != newest:
            return
        # A stale writer's manifest can land after its shards were cleared. It must not displace a whole copy.
        manifests.sort(key=lambda manifest: not manifest.object_keys.issubset(contents[manifest.id]))
        # A checkpoint with a broken manifest may have been a permanent one, so it is left for a person.
        needless = {manifest.id for manifest in manifests} - retained(manifests, keep)
        # Manifests go first: a crash halfway then leaves an uncommitted folder, not a damaged checkpoint.
        self.storage.delete(found.manifest_key for found in needless)
        leftovers = needless | (contents.keys() - committed)
        self.storage.delete(key for found in leftovers for key in contents[found])
        self._left_by_pruning = {found: keys for found, keys in contents.items() if found not in leftovers}
        for found in needless:
            self._manifests.pop(found, None)
        if sweeping:
            self.storage.clear_unfinished("checkpoints", lambda key: _is_before(key, newest))
            # Listing them all at every save would take time in the square of their number.
            pause = len(self._left_by_pruning) // CHECKPOINTS_LISTED_PER_SAVE
            self._next_sweep = (newest.generation, newest.serial + pause)


def retained(newest_first: Sequence[Manifest], keep: int) -> set[CheckpointId]:
    """The last `keep` steps, each best, the permanent ones and the last audited one, in their newest copy."""
    by_step: dict[int, CheckpointId] = {}
    for manifest in newest_first:
        by_step.setdefault(manifest.step, manifest.id)
    steps = {*list(by_step)[:keep], *newest_first[0].best.values()}
    steps.update(manifest.step for manifest in newest_first if manifest.permanent)
    audited = [manifest.id for manifest in newest_first if not manifest.is_unaudited]
    return {by_step[step] for step in steps if step in by_step} | set(audited[:1])


def _is_before(key: str, newest: CheckpointId) -> bool:
    """`newest` has all the frozen objects that it needs, and a later save would only try again."""
    return key.startswith(f"checkpoints/{FROZEN}/") or (CheckpointId.of_key(key) or newest) < newest


def _best_step(manifest: Manifest, score: str) -> int:
    if not manifest.best:
        raise ConfigError("The run has no best checkpoint. Name a score under validation.best in the spec.")
    if score and score not in manifest.best:
        raise ConfigError(f"The run does not track '{score}'. It tracks {', '.join(manifest.best)}.")
    return manifest.best[score or next(iter(manifest.best))]
