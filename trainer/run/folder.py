"""Where each document lives in `<storage>/<name>`. The layout is described in docs/format.md."""

import contextlib
import hashlib
import json
import socket
import uuid
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from trainer import webhook
from trainer.config import Config
from trainer.config.script import ScriptConfig, stored_config
from trainer.config.values import is_url
from trainer.errors import ConfigError, FatalError
from trainer.run.records import (
    FORMAT,
    BadNode,
    Claim,
    Failure,
    Outcome,
    ProfileRequest,
    Progress,
    Record,
    Requests,
    Submitted,
    Versioned,
)
from trainer.storage import MissingObject, Storage, StorageError, open_storage
from trainer.storage.directory import volume
from trainer.storage.guarded import GuardedStorage
from trainer.storage.retry import retry_for

R = TypeVar("R", bound=Record)
C = TypeVar("C", bound=Claim)

SWEEPS = ".sweeps"
"""A folder beside the runs, with one for each sweep. No run's name starts with a dot."""

_DISPENSABLE = (Progress, Requests, Failure, BadNode, ProfileRequest)
"""A run can do without one of these, so a damaged one counts as absent."""


class DamagedRecord(ConfigError):
    """A document is not what its name says."""


def read_record(storage: Storage, key: str, kind: type[R]) -> R | None:
    try:
        return _read_intact(storage, key, kind)
    except DamagedRecord:
        if kind in _DISPENSABLE:
            return None
        raise


def _read_intact(storage: Storage, key: str, kind: type[R]) -> R | None:
    try:
        data = storage.read(key)
    except MissingObject:
        return None
    try:
        if issubclass(kind, Versioned) and (found := Versioned.model_validate_json(data).format) > FORMAT:
            raise ConfigError(
                f"{storage.url}/{key} has format {found}, and this version reads up to format {FORMAT}. "
                "Upgrade elastic-launcher."
            )
        return kind.model_validate_json(data)
    except ValueError as error:
        raise DamagedRecord(f"{storage.url}/{key} is damaged: it is no {kind.__name__} record") from error


class Submission:
    """One go at a run, from a submit to its outcome. Restarts and requeues stay within it."""

    def __init__(self, run: "RunFolder", record: Submitted) -> None:
        self.run = run
        self.record = record
        self.number = record.number
        self.folder = _submission_folder(record.number)
        self.storage = run.storage.child(self.folder)
        self.refusal: Failure | None = None
        """Why a later submission was refused, if this one came from its `unless_refused`."""
        run.tie_to(record)

    @cached_property
    def config(self) -> Config | ScriptConfig:
        return stored_config(self.record.spec)

    @property
    def task_config(self) -> Config:
        """For what only a task can do."""
        if not isinstance(self.config, Config):
            raise ConfigError(f"{self.run.url} runs a script, and this needs a task.")
        return self.config

    @cached_property
    def copied_from(self) -> str | None:
        """The folder that its job works in, if that is not this one under any path."""
        spec, here = self.record.spec, self.run.url
        home = f"{spec['storage'].rstrip('/')}/{spec['name']}"
        if is_url(home) != is_url(here):
            return home
        if open_storage(home).url == here:
            return None
        if is_url(home):
            return home
        return None if (volume.inode(home) or self.record.inode) in (None, volume.inode(here)) else home

    def handle(self) -> dict[str, Any] | None:
        """What the scheduler needs to find its job again. A copy has none, as that job is the original's."""
        if self.copied_from or self.run.found_deleted:
            return None
        try:
            handle = json.loads(self.storage.read("handle.json"))
        except (MissingObject, ValueError):
            return None
        return handle if isinstance(handle, dict) else None

    def set_handle(self, handle: dict[str, Any]) -> None:
        self.storage.write("handle.json", json.dumps(handle).encode())

    def progress(self) -> Progress | None:
        return read_record(self.storage, "progress.json", Progress)

    def outcome(self) -> Outcome | None:
        """Deleting the run's folder ends it too."""
        try:
            outcome = read_record(self.storage, "outcome.json", Outcome)
        except DamagedRecord as error:
            unknown = Failure(kind="lost", message=f"It has ended, but how is unknown. {error}")
            outcome = Outcome(state="failed", error=unknown)
        if self.run.is_deleted():
            return Outcome(state="cancelled", error=Failure(kind="lost", message=_deleted(self.run.url)))
        return outcome

    def end(self, outcome: Outcome) -> None:
        """Of the processes that see the end, the one whose outcome stands tells the webhook."""
        try:
            stands = self.storage.create("outcome.json", outcome.encode())
        except StorageError as error:
            if volume.lacked_room(error):
                self._mark("disk-full")
            raise
        if stands:
            webhook.post(self.run.url, outcome.state, outcome.summary())()

    def ended_on_a_full_disk(self) -> bool:
        return _exists(self.storage, "disk-full")

    def unless_refused(self) -> "Submission":
        """The one that gives the run its state. A resume that was refused before it began changes nothing."""
        outcome = self.outcome()
        if not (outcome and outcome.error and outcome.error.kind == "config") or self.progress():
            return self
        if (before := self.run.submission(self.number - 1)) is None:
            return self
        standing = before.unless_refused()
        if (earlier := standing.outcome()) is None or earlier.state == "failed":
            return self
        standing.refusal = outcome.error
        return standing

    def requests(self) -> Requests:
        requests = read_record(self.storage, "requests.json", Requests) or Requests()
        return requests.replace(cancel=True) if self.has_cancel_mark() or self.run.found_deleted else requests

    def has_cancel_mark(self) -> bool:
        return _exists(self.storage, "cancel")

    def request(self, *, cancel: bool = False, nodes: int | None = None) -> None:
        """Each kind of request has a key of its own, so that neither can erase the other."""
        if cancel:
            self._mark("cancel")
            with contextlib.suppress(StorageError):  # For nodes of the first release, which know no mark.
                self.storage.write("requests.json", self.requests().encode())
        if nodes:
            self.storage.write("requests.json", self.requests().replace(nodes=nodes).encode())

    def profile_request(self) -> ProfileRequest | None:
        return read_record(self.storage, "profile.json", ProfileRequest)

    def request_profile(self, request: ProfileRequest | None) -> None:
        """None takes the request back."""
        if request:
            self.storage.write("profile.json", request.encode())
        else:
            self.storage.delete(["profile.json"])

    def _mark(self, key: str) -> None:
        """An empty file still fits on a full disk."""
        self.storage.write(key, b"")

    def damaged_records(self) -> list[str]:
        """The keys, in the run's folder, of those that this submission does without."""
        storage, own = self.run.storage, self.folder
        kinds: dict[str, type[Record]] = {
            f"{own}/handle.json": Record,
            f"{own}/outcome.json": Outcome,
            f"{own}/requests.json": Requests,
            **{entry.key: Failure for entry in storage.list(f"{own}/failures")},
            **{entry.key: BadNode for entry in storage.list(f"{own}/set-aside")},
            _generation_key(self.run.latest_generation()): Claim,
        }
        damaged = []
        for key, kind in kinds.items():
            try:
                _read_intact(storage, key, kind)
            except DamagedRecord:
                damaged.append(key)
        return damaged

    def failures(self) -> list[Failure]:
        """Every crash, the first one first."""
        found = (read_record(self.storage, entry.key, Failure) for entry in self.storage.list("failures"))
        return sorted(filter(None, found), key=lambda failure: failure.time)

    def add_failure(self, failure: Failure) -> None:
        self.storage.write(f"failures/{uuid.uuid4().hex}.json", failure.encode())

    def bad_nodes(self, *, unproven_too: bool = False) -> list[BadNode]:
        """Those that are set aside, the first one first."""
        found = (read_record(self.storage, entry.key, BadNode) for entry in self.storage.list("set-aside"))
        return sorted(
            (one for one in found if one and (one.proven or unproven_too)), key=lambda one: one.time
        )

    def set_aside(self, node: BadNode) -> None:
        self.storage.write(_bad_node_key(node), node.encode())

    def take_back(self, node: BadNode) -> None:
        self.storage.delete([_bad_node_key(node)])


class _Stamp(Record):
    """What tells a submission from the one with its number in a folder that was made afresh."""

    time: float


class RunFolder:
    """Once it has a `Submission`, its storage changes nothing unless that one's record is still there.

    So a run neither remakes a folder that was deleted, nor touches a new run of the same name.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage: Storage = GuardedStorage(storage, self._refuse_if_deleted)
        self.url = storage.url
        above, _, self.name = storage.url.rpartition("/")
        self.location = above or "/"
        """The spec's `storage`, which holds this run, others and their sweeps."""
        self.found_deleted = False
        """What the last look found. Every write takes one."""
        self._tied_to: Submitted | None = None
        self._mounts: set[tuple[str, str]] | None = None
        """Those that led to the folder when it was first seen."""

    def tie_to(self, record: Submitted) -> None:
        if self._tied_to is None or record.number > self._tied_to.number:
            self._tied_to = record

    def is_deleted(self) -> bool:
        """Raises `StorageError` where it may only be out of reach."""
        if (record := self._tied_to) is None:
            return False
        try:
            stamp = read_record(self.storage, _submission_key(record.number), _Stamp)
        except DamagedRecord:
            return False
        if stamp:
            self._note_mounts()
        elif self._mounts != volume.mounts_above(self.url):
            raise StorageError(f"{self.url} is not there. Is its volume mounted?")
        self.found_deleted = stamp is None or stamp.time != record.time
        return self.found_deleted

    def _note_mounts(self) -> None:
        if self._mounts is None:
            self._mounts = volume.mounts_above(self.url)

    def _refuse_if_deleted(self, key: str) -> None:
        if self.is_deleted():
            # Training would wait out a storage error. All other writers shrug one off.
            ends_training = key.startswith(("checkpoints", "generations"))
            raise (FatalError if ends_training else StorageError)(_deleted(self.url))

    def submission(self, number: int) -> Submission | None:
        if (record := read_record(self.storage, _submission_key(number), Submitted)) is None:
            return None
        self._note_mounts()
        return Submission(self, record)

    def latest_submission(self) -> Submission | None:
        numbers = [int(name) for name in self.storage.folders("submissions") if name.isdecimal()]
        return next(filter(None, map(self.submission, sorted(numbers, reverse=True))), None)

    def add_submission(self, record: Submitted) -> Submission:
        if not self.storage.create(_submission_key(record.number), record.encode()):
            raise ConfigError(f"{self.url} has just been submitted by someone else, so it is live.")
        return Submission(self, record)

    def last_progress(self) -> Progress | None:
        """Of the newest submission that got as far as training."""
        submission = self.latest_submission()
        while submission:
            outcome = submission.outcome()
            if progress := (outcome and outcome.progress) or submission.progress():
                return progress
            submission = self.submission(submission.number - 1)
        return None

    # A generation is one group of workers. Its number is claimed once, and fences all earlier groups.

    def claim_generation(self, generation: int, claim: Claim) -> bool:
        return self.storage.create(_generation_key(generation), claim.encode())

    def generation_claim(self, generation: int, kind: type[C]) -> C | None:
        key = _generation_key(generation)
        try:
            claim = read_record(self.storage, key, kind)
        except DamagedRecord:
            claim = kind(submission=0)  # Its number stays taken, by a group that nobody can join.
        if claim:
            self._refuse_if_deleted(key)  # Or a worker would bring its weights to a new run's group.
        return claim

    def latest_generation(self) -> int:
        names = (entry.key.removeprefix("generations/")[:-5] for entry in self.storage.list("generations"))
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def superseded(self, generation: int) -> bool:
        return _exists(self.storage, _generation_key(generation + 1))


def open_submission(run_url: str, number: int, patience: float = 60.0) -> Submission:
    """For a process that was started to work on it. It waits out a storage outage of `patience` seconds."""
    run = RunFolder(open_storage(run_url))
    if submission := retry_for(lambda: run.submission(number), patience):
        return submission
    raise FatalError(
        f"{run_url} has no submission {number}, as seen from {socket.gethostname()}. "
        "Is the storage the same on every node?"
    )


class ProfileKeys(NamedTuple):
    trace: str
    summary: str


def profile_keys(request: ProfileRequest) -> ProfileKeys:
    return ProfileKeys(f"profiles/{request.id}/trace.json.gz", f"profiles/{request.id}/summary.json")


def _exists(storage: Storage, key: str) -> bool:
    with contextlib.suppress(MissingObject):
        storage.read(key)
        return True
    return False


def _deleted(url: str) -> str:
    return f"The run's folder {url} was deleted or moved while the run was live."


def _submission_key(number: int) -> str:
    return f"{_submission_folder(number)}/submission.json"


def _submission_folder(number: int) -> str:
    return f"submissions/{number:06d}"


def _bad_node_key(node: BadNode) -> str:
    return f"set-aside/{hashlib.sha256(repr(node.place).encode()).hexdigest()[:16]}.json"


def _generation_key(generation: int) -> str:
    return f"generations/{generation:08d}.json"
