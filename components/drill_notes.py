"""How `launcher drill` and its workers keep in step, through two files in a folder of the drill's.

The drill says how far training may go, so that a task of any speed meets the same faults. Workers note what
they do, which is the drill's evidence apart from anything that the run reports of itself.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer.vitals import Vitals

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
        self._limit, self._notes = folder / "limit", folder / "notes"
        self._read: list[Note] = []
        self._offset = self._generation = 0

    def allow(self, step: int) -> None:
        self._limit.with_suffix(".new").write_text(str(step))
        self._limit.with_suffix(".new").replace(self._limit)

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

    def holds(self, step: int, vitals: Vitals) -> bool:
        if vitals.generation != self._generation:
            self._generation = vitals.generation
            self._note("joined", step, vitals)
        return step >= int(self._limit.read_text())

    def noting(self, after_step: Callable[[int], None], vitals: Vitals) -> Callable[[int], None]:
        def note_step(step: int) -> None:
            after_step(step)
            self._note("stepped", step, vitals)
            time.sleep(SHORTEST_STEP_SECONDS)

        return note_step

    def _note(self, event: str, step: int, vitals: Vitals) -> None:
        with self._notes.open("a") as file:
            file.write(f"{event} {step} {vitals.generation} {vitals.rank} {os.getpid()} {time.time()}\n")
