"""The small JSON documents in a run's folder."""

import time
import uuid
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trainer.errors import Fault

FORMAT = 3
"""The version of the run folder and of its checkpoints."""

INHERITED = 0
"""The generation of the checkpoints and history that a fork has from its parent. Groups count from 1."""

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "preempted"]
Activity = Literal["training", "waiting for nodes", "stopping", "preempted"]
Scores = dict[str, float | None]
"""A score that is not finite is None, since JSON has no NaN."""
KEPT = ("compute", "data", "communication")
"""The phases of a step. In a ledger they hold only the steps that were kept."""
RECOVERY_CAUSES = ("lost", "silent", "left", "joined", "restart")


class Record(BaseModel):
    """Unknown keys are ignored, so that adding one needs no new format."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Versioned(Record):
    format: int = FORMAT


class FrozenCode(Record):
    """Names an archive in the run's `code/`. The paths are those of the submitting machine."""

    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    root: str
    """The folder that the archive's names are relative to."""
    home: str
    """The spec's folder."""
    entry: str | None = None
    """The task's file, or the script."""
    import_roots: tuple[str, ...] = ()
    """Folders of the project around the spec, whose packages are imported from the archive."""


class Parent(Record):
    """Where a fork came from."""

    url: str
    step: int
    changed: tuple[str, ...] = ()
    """The keys to which the fork gave other values."""

    def without_steps(self, total_steps: int) -> str:
        return (
            f"The fork would train no step under its new settings: it starts after step {self.step}, and has "
            f"{total_steps} in all. Raise train.duration, or choose an earlier --checkpoint."
        )


class Halving(Record):
    metric: str
    mode: Literal["max", "min"]
    after: int
    factor: int


class Trial(Record):
    """A run's part in a sweep."""

    sweep: str
    settings: dict[str, Any]
    halving: Halving | None = None


class Submitted(Versioned):
    """One `launcher submit`. Writing it with put-if-absent is what admits only one of two at once."""

    number: int
    scheduler: str
    spec: dict[str, Any]
    """Resolved, and without secrets."""
    workdir: str
    """The spec's folder, where the task runs."""
    code: FrozenCode | None = None
    version: str | None = None
    """Of the elastic-launcher that submitted."""
    inode: int | None = None
    """Of the run's folder, which tells it from a copy where its first path cannot be seen."""
    submitter: dict[str, Any] | None = None
    """The process that is to write the handle."""
    secret_names: tuple[str, ...] = ()
    """Of the variables that `spec` leaves out."""
    parent: Parent | None = None
    trial: Trial | None = None
    time: float = Field(default_factory=time.time)


class Claim(Record):
    """Opens a generation."""

    submission: int
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Tells two claimants apart."""


class Failure(Record):
    kind: Literal["exception", "signal", "oom", "hang", "fatal", "config", "lost"]
    message: str
    traceback: str | None = None
    host: str | None = None
    node: str | None = None
    rank: int | None = None
    step: int | None = None
    """The step in flight."""
    incident: str = ""
    """Shared by workers that failed together, which the budget counts once."""
    fault: Fault | None = None
    """What a check has found wrong with the worker's node."""
    finding: str = ""
    """What the workers disagreed on."""
    time: float = Field(default_factory=time.time)

    def __str__(self) -> str:
        places = {"rank": self.rank, "host": self.host, "step": self.step}
        where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
        return f"{self.message} ({where})" if where and self.kind != "config" else self.message


class BadNode(Record):
    """A node that takes no part in its submission any more."""

    node: str
    host: str
    machine: str | None = None
    """What a pod runs on, where its `host` is only the pod."""
    fault: Fault
    message: str
    step: int | None = None
    finding: str = ""
    proven: bool = True
    """False until the same work has succeeded elsewhere. Till then the fault may be the task's."""
    time: float = Field(default_factory=time.time)

    @property
    def place(self) -> tuple[str, str, str | None]:
        """A node of the same name in another place is a replacement."""
        return self.node, self.host, self.machine

    def __str__(self) -> str:
        where = self.machine or self.host
        return f"{self.node}{f' on {where}' * (where != self.node)}: {self.message}"


class BestScore(Record):
    value: float
    step: int


class Ledger(Record):
    """Where the run's wall time went and what failures cost it, over all its submissions."""

    submission: int = 0
    generation: int = 0
    step: int = 0
    time: float = 0.0
    """Up to when it accounts, by its writer's clock."""
    seconds: dict[str, float] = {}
    """By phase: those in `KEPT`, and checkpoint, validation, startup, recovery and redone."""
    recoveries: dict[str, int] = {}
    last_recovery_seconds: float = 0.0
    steps_redone: int = 0

    @property
    def kept_seconds(self) -> float:
        return sum(self.seconds.get(phase, 0.0) for phase in KEPT)

    def goodput(self, now: float | None = None) -> float:
        """With `now`, a pause that is still going on counts too."""
        wall = sum(self.seconds.values()) + (max(0.0, now - self.time) if now else 0.0)
        return self.kept_seconds / wall if wall else 0.0

    def charged(self, phase: str, seconds: float) -> Self:
        return self.replace(seconds=self.seconds | {phase: self.seconds.get(phase, 0.0) + seconds})


class Progress(Record):
    """How far the run is. The leader rewrites it about once a second."""

    activity: Activity = "training"
    step: int = 0
    total_steps: int | None = None
    samples: int = 0
    world_size: int = 0
    generation: int = 0
    loss: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    """In what the task's `count` counts, if it has one."""
    mfu: float | None = None
    """Model FLOPs utilisation: the model's operations, as a share of what the devices could do."""
    device: str | None = None
    """`cpu`, or the name of the GPUs."""
    precision: str | None = None
    seconds_left: float | None = None
    validation: Scores = {}
    best: dict[str, BestScore] = {}
    stopped_early: bool = False
    checkpoint_step: int | None = None
    checkpoint_time: float | None = None
    storage_error: str | None = None
    ledger: Ledger | None = None
    time: float = Field(default_factory=time.time)

    def speeds(self) -> list[str]:
        """Those that are known, in words."""
        forms = [
            ("{:,.0f} samples/s", self.samples_per_second),
            ("{:,.0f} tokens/s", self.tokens_per_second),
            ("MFU {:.1%}", self.mfu),
        ]
        return [form.format(value) for form, value in forms if value is not None]


class Outcome(Record):
    """How a submission ended. The first one written stands."""

    state: State
    error: Failure | None = None
    progress: Progress | None = None
    time: float = Field(default_factory=time.time)

    def summary(self) -> str:
        """What follows the run's name in a sentence."""
        progress = self.progress or Progress()
        state = "stopped early" if progress.stopped_early and self.state == "succeeded" else self.state
        step = f" at step {progress.step} of {progress.total_steps}" if progress.total_steps else ""
        scores = ", ".join(
            f"{name} {value:.4g}" for name, value in progress.validation.items() if value is not None
        )
        detail = self.error or scores
        return f"{state}{step}: {detail}" if detail else f"{state}{step}"


class ProfileRequest(Record):
    steps: int
    id: str = Field(pattern=r"^[\w-]+$")
    """The name of the answer's folder."""


class Operator(Record):
    name: str
    calls: int
    cpu_seconds: float
    device_seconds: float
    """Neither counts the operators that it calls."""


class Profile(Record):
    """What rank 0 did in a few steps."""

    first_step: int = 0
    steps: int = 0
    seconds: float = 0.0
    operators: tuple[Operator, ...] = ()
    error: str | None = None


class Requests(Record):
    """What the user has asked of a live submission."""

    cancel: bool = False
    nodes: int | None = None
