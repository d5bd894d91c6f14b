"""Does things to the processes of a live local run, and measures what each costs."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import psutil

from components.worker.drill_notes import DrillNotes, Note
from launcher.runs.status import run_status
from trainer.errors import FatalError
from trainer.run.folder import Submission

T = TypeVar("T")

COMMON_FAULTS = ("kill-node", "resize", "kill-worker", "preempt-node")
ALL_FAULTS = (*COMMON_FAULTS, "kill-two", "freeze-node", "freeze-worker", "kill-all")


@dataclass(frozen=True)
class FaultResult:
    fault: str
    rank: int | None
    step: int
    pause: float
    """Seconds from the fault, or the request, to the first step of the group that followed."""
    steps_lost: int
    threads: int
    descriptors: int
    memory: int
    """These three are the most of any worker, once the group was whole again."""


class FaultInjector:
    def __init__(self, submission: Submission, notes: DrillNotes, seed: int) -> None:
        self._submission, self._notes, self._random = submission, notes, random.Random(seed)
        self._nodes = submission.config.resources.nodes.max

    def inject(self, fault: str, at_step: int) -> FaultResult:
        """Lets the run go to that step, and hits it during the next."""
        self._notes.allow(at_step)
        self._wait(lambda: self._furthest() >= at_step)
        members = self._wait(self._whole_group)
        self._random.shuffle(members)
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
        survivors = [
            psutil.Process(note.pid) for note in self._wait(lambda: self._whole_group(after=generation))
        ]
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
            threads=max(worker.num_threads() for worker in survivors),
            descriptors=max(worker.num_fds() for worker in survivors),
            memory=max(worker.memory_info().rss for worker in survivors),
        )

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
                if not (status := run_status(self._submission)).is_live:
                    raise FatalError(
                        f"The disturbed run {status.state} at step {status.step}: {status.error}"
                    )
        return value


def _agent_of(worker: psutil.Process) -> psutil.Process:
    return next(parent for parent in worker.parents() if "components.agent" in parent.cmdline())


def _signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
