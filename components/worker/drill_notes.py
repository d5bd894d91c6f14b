"""How `launcher drill` and its workers keep in step, through files in a folder of the drill's.

The drill says how far training may go, so that a task of any speed meets the same faults. Workers note what
they do, which is the drill's evidence apart from anything that the run reports of itself.
"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from trainer.distributed.group import Group

VARIABLE = "LAUNCHER_DRILL"
SHORTEST_STEP_SECONDS = 0.02


class Note(NamedTuple):
    event: str
    """`joined` or `stepped`."""
    step: int
    generation: int
    rank: int
    pid: int
    time: float


class DrillNotes:
    def __init__(self, folder: Path) -> None:
        self._folder, self._limit, self._notes = folder, folder / "limit", folder / "notes"
        self._read: list[Note] = []
        self._offset = 0

    def allow(self, step: int) -> None:
        self._limit.with_suffix(".new").write_text(str(step))
        self._limit.with_suffix(".new").replace(self._limit)

    def ailment(self, node: str, name: str) -> Path:
        """While this file exists, that node has it. See `drill_ailments`."""
        return self._folder / f"{node}.{name}"

    def read(self) -> list[Note]:
        with self._notes.open("a+b") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    event, step, generation, rank, pid, when = line.decode().split()
                    self._read.append(
                        Note(event, int(step), int(generation), int(rank), int(pid), float(when))
                    )
                    self._offset += len(line)
        return self._read

    # A worker's side, as the `Observer` of its loop.

    def joined(self, group: "Group", step: int) -> None:
        self._note("joined", group, step)

    def stepped(self, group: "Group", step: int) -> None:
        self._note("stepped", group, step)
        time.sleep(SHORTEST_STEP_SECONDS)

    def holds(self, step: int) -> bool:
        return step >= int(self._limit.read_text())

    def _note(self, event: str, group: "Group", step: int) -> None:
        with self._notes.open("a") as file:
            file.write(f"{event} {step} {group.generation} {group.rank} {os.getpid()} {time.time()}\n")
