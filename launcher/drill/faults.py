"""Does things to the processes of a live local run, and measures what each costs."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from components.worker.drill_notes import DrillNotes, Note
from launcher.runs.status import run_status
from trainer.errors import FatalError
from trainer.run.folder import Submission
from trainer.run.journal import Follower
from trainer.run.records import BadNode

T = TypeVar("T")

COMMON_FAULTS = ("kill-node", "resize", "kill-worker", "preempt-node")
FLIPS = ("flip-bit", "flip-gradient")
AILMENTS = ("bad-node", "slow-node", *FLIPS)
"""The run itself has to find these."""
ALL_FAULTS = (*COMMON_FAULTS, "kill-two", "freeze-node", "freeze-worker", "kill-all", *AILMENTS)
STEPS_PER_AILMENT = 18


class DrillFailed(Exception):
    """The disturbed run has found a difference that the drill did not make."""

    def __init__(self, message: str, finding: str) -> None:
        super().__init__(message)
        self.finding = finding


@dataclass(frozen=True)
class FaultResult:
    fault: str
    rank: int | None
    step: int
    pause: float
    """Seconds from the fault to the next group's first step, or from an ailment to its discovery."""
    steps_lost: int
    threads: int
    descriptors: int
    memory: int
    """These three are the most of any worker, once the group was whole again."""
    found: str | None = None
    """For an ailment, what the run said of its node. None if it did not name it."""


class FaultInjector:
    def __init__(self, submission: Submission, notes: DrillNotes, seed: int) -> None:
        self._submission, self._notes, self._random = submission, notes, random.Random(seed)
        self._nodes = submission.config.resources.nodes.max
        self._events, self._ailing = Follower(submission.run.storage, "events"), ""

    def inject(self, fault: str, at_step: int) -> FaultResult:
        """Lets the run go to that step, and hits it during the next."""
        self._notes.allow(at_step)
        self._wait(lambda: self._furthest() >= at_step)
        members = self._wait(self._whole_group)
        self._random.shuffle(members)
        if fault in AILMENTS:
            return self._sicken(fault, members)
        if fault == "resize":
            members.sort(key=lambda note: _agent_of(psutil.Process(note.pid)).cmdline(), reverse=True)
        workers = [psutil.Process(note.pid) for note in members]
        generation, furthest = members[0].generation, self._furthest()

        self._notes.allow(furthest + 2)
        time.sleep(self._random.uniform(0, 0.03))
        struck, frozen = time.time(), self._inflict(fault, workers)
        try:
            self._wait(lambda: any(note.generation > generation for note in self._notes.read()))
            furthest = max(note.step for note in self._steps() if note.generation <= generation)
            self._notes.allow(furthest + 2)
            first = self._wait(lambda: next((n for n in self._steps() if n.generation > generation), None))
        finally:
            _signal(frozen, signal.SIGCONT)
        self._submission.request(nodes=self._nodes)
        usage = self._usage_once_whole(generation)
        # A victim may have finished the step in flight while the others had not.
        unhurt = {note.pid for note in members[{"kill-two": 2, "kill-all": 0}.get(fault, 1) :]}
        completed = max(
            (n.step for n in self._steps() if n.generation <= generation and n.pid in unhurt), default=0
        )
        return FaultResult(
            fault=fault,
            rank=None if fault == "kill-all" else members[0].rank,
            step=furthest,
            pause=first.time - struck,
            steps_lost=max(0, completed + 1 - first.step),
            **usage,
        )

    def _sicken(self, fault: str, members: list[Note]) -> FaultResult:
        """Lets the run go step by step until it names the node, and then gives it a new one."""
        # Only rank 0 is sure to have a micro-batch, and only the others can be spared theirs.
        members.sort(key=lambda note: {"flip-gradient": note.rank, "slow-node": -note.rank}.get(fault, 0))
        victim, agent = members[0], _agent_of(psutil.Process(members[0].pid))
        self._ailing = node = agent.cmdline()[agent.cmdline().index("--name") + 1]
        start, struck, kind = (
            self._furthest(),
            time.time(),
            "balanced" if fault == "slow-node" else "set-aside",
        )
        said: list[str] = []

        def is_named() -> bool:
            news = (
                event for event in self._events.read() if event["time"] > struck and event["kind"] == kind
            )
            said.extend(event["message"] for event in news if event["node"] == node)
            return bool(said)

        def accusations() -> list[BadNode]:
            return self._submission.bad_nodes(unproven_too=True)

        (ailment := self._notes.ailment(node, fault)).touch()
        for step in range(start + 1, start + STEPS_PER_AILMENT - 1):
            if is_named() or accusations():
                break
            self._notes.allow(step)
            self._wait(lambda step=step: accusations() or (self._furthest() >= step and self._whole_group()))  # type: ignore[misc]
        if accusations():
            self._notes.allow(self._furthest() + 2)  # A suspect is convicted by the others' success.
            self._wait(is_named)
        pause, generation = time.time() - struck, max(note.generation for note in self._notes.read())
        ailment.unlink(missing_ok=True)
        for record in accusations():
            self._submission.take_back(record)
        _signal([agent, *agent.children(recursive=True)], signal.SIGKILL)
        usage, self._ailing = self._usage_once_whole(generation), ""
        lost = _furthest_setback([note for note in self._notes.read() if note.time > struck])
        return FaultResult(
            fault, victim.rank, start, pause, lost, **usage, found=said[0] if is_named() else None
        )

    def _usage_once_whole(self, after: int) -> dict[str, Any]:
        workers = [psutil.Process(note.pid) for note in self._wait(lambda: self._whole_group(after))]
        return {
            "threads": max(worker.num_threads() for worker in workers),
            "descriptors": max(worker.num_fds() for worker in workers),
            "memory": max(worker.memory_info().rss for worker in workers),
        }

    def refuse_false_alarms(self) -> None:
        """Or true ones, of state that a replacement does not get."""
        error = run_status(self._submission).error
        if error and error.finding:
            raise DrillFailed(error.message, error.finding)
        for record in self._submission.bad_nodes():
            if record.node != self._ailing:
                raise DrillFailed(f"The run has set aside {record}", record.finding)

    def _inflict(self, fault: str, workers: list[psutil.Process]) -> list[psutil.Process]:
        """Returns what it has frozen."""
        victims = {"kill-two": workers[:2], "kill-all": workers}.get(fault, workers[:1])
        agents = [_agent_of(worker) for worker in victims]
        nodes = [process for agent in agents for process in (agent, *agent.children(recursive=True))]
        match fault:
            case "resize":
                self._submission.request(nodes=self._nodes - 1)
            case "preempt-node":
                _signal(nodes, signal.SIGTERM)
            case "kill-worker":
                _signal(victims, signal.SIGKILL)
            case "freeze-worker":
                _signal(victims, signal.SIGSTOP)
            case "freeze-node":
                _signal(nodes, signal.SIGSTOP)
                return nodes
            case _:
                _signal(nodes, signal.SIGKILL)
        return []

    def _whole_group(self, after: int = 0) -> list[Note]:
        notes = self._notes.read()
        latest = max((note.generation for note in notes), default=0)
        members = [note for note in notes if note.generation == latest and note.event == "joined"]
        whole = (
            latest > after and len(members) == self._nodes and all(psutil.pid_exists(n.pid) for n in members)
        )
        return sorted(members, key=lambda note: note.rank) if whole else []

    def _steps(self) -> Iterable[Note]:
        return (note for note in self._notes.read() if note.event == "stepped")

    def _furthest(self) -> int:
        return max((note.step for note in self._steps()), default=0)

    def _wait(self, condition: Callable[[], T | None]) -> T:
        checked = time.monotonic()
        deadline = checked + self._submission.config.recovery.slow_timeout
        while not (value := condition()):
            time.sleep(0.01)
            if time.monotonic() - checked > 1:
                checked = time.monotonic()
                if checked > deadline:
                    raise FatalError("The disturbed run has stood still for recovery.slow_timeout.")
                self.refuse_false_alarms()
                if not (status := run_status(self._submission)).is_live:
                    raise FatalError(
                        f"The disturbed run {status.state} at step {status.step}: {status.error}"
                    )
        return value


def _furthest_setback(notes: Iterable[Note]) -> int:
    furthest = setback = 0
    for note in notes:
        furthest = max(furthest, note.step)
        setback = max(setback, furthest - note.step if note.event == "joined" else 0)
    return setback


def _agent_of(worker: psutil.Process) -> psutil.Process:
    return next(parent for parent in worker.parents() if "components.agent" in parent.cmdline())


def _signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
