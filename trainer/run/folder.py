"""Where each document lives in `<storage>/<name>`. The layout is described in docs/format.md."""

import hashlib
import json
import socket
import uuid
from functools import cached_property
from typing import Any, TypeVar

from trainer.config import Config
from trainer.config.script import ScriptConfig, stored_config
from trainer.errors import ConfigError, FatalError
from trainer.run.records import (
    FORMAT,
    BadNode,
    Claim,
    Failure,
    Outcome,
    Progress,
    Record,
    Requests,
    Submitted,
    Versioned,
)
from trainer.storage import MissingObject, Storage, open_storage
from trainer.storage.retry import retry_for

R = TypeVar("R", bound=Record)


class DamagedRecord(ConfigError):
    """A document is not what its name says."""


def read_record(storage: Storage, key: str, kind: type[R]) -> R | None:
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

    @cached_property
    def config(self) -> Config | ScriptConfig:
        return stored_config(self.record.spec)

    @property
    def task_config(self) -> Config:
        """For what only a task can do."""
        if not isinstance(self.config, Config):
            raise ConfigError(f"{self.run.url} runs a script, and this needs a task.")
        return self.config

    def handle(self) -> dict[str, Any] | None:
        """What the scheduler needs to find its job again."""
        try:
            return dict(json.loads(self.storage.read("handle.json")))
        except MissingObject:
            return None

    def set_handle(self, handle: dict[str, Any]) -> None:
        self.storage.write("handle.json", json.dumps(handle).encode())

    def progress(self) -> Progress | None:
        try:
            return read_record(self.storage, "progress.json", Progress)
        except DamagedRecord:  # It is written without fsync, so a power cut may empty it.
            return None

    def outcome(self) -> Outcome | None:
        return read_record(self.storage, "outcome.json", Outcome)

    def end(self, outcome: Outcome) -> None:
        self.storage.create("outcome.json", outcome.encode())

    def requests(self) -> Requests:
        return read_record(self.storage, "requests.json", Requests) or Requests()

    def request(self, **changes: Any) -> None:
        self.storage.write("requests.json", self.requests().replace(**changes).encode())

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


class RunFolder:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.url = storage.url
        self.name = storage.url.rpartition("/")[2]

    def submission(self, number: int) -> Submission | None:
        record = read_record(self.storage, f"{_submission_folder(number)}/submission.json", Submitted)
        return Submission(self, record) if record else None

    def latest_submission(self) -> Submission | None:
        numbers = [int(name) for name in self.storage.folders("submissions") if name.isdecimal()]
        return next(filter(None, map(self.submission, sorted(numbers, reverse=True))), None)

    def add_submission(self, record: Submitted) -> Submission:
        if not self.storage.create(f"{_submission_folder(record.number)}/submission.json", record.encode()):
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

    def generation_claim(self, generation: int, kind: type[R]) -> R | None:
        return read_record(self.storage, _generation_key(generation), kind)

    def latest_generation(self) -> int:
        names = (entry.key.removeprefix("generations/")[:-5] for entry in self.storage.list("generations"))
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def superseded(self, generation: int) -> bool:
        return self.generation_claim(generation + 1, Record) is not None


def open_submission(run_url: str, number: int, patience: float = 60.0) -> Submission:
    """For a process that was started to work on it. It waits out a storage outage of `patience` seconds."""
    run = RunFolder(open_storage(run_url))
    if submission := retry_for(lambda: run.submission(number), patience):
        return submission
    raise FatalError(
        f"{run_url} has no submission {number}, as seen from {socket.gethostname()}. "
        "Is the storage the same on every node?"
    )


def _submission_folder(number: int) -> str:
    return f"submissions/{number:06d}"


def _bad_node_key(node: BadNode) -> str:
    return f"set-aside/{hashlib.sha256(f'{node.node} {node.host}'.encode()).hexdigest()[:16]}.json"


def _generation_key(generation: int) -> str:
    return f"generations/{generation:08d}.json"
