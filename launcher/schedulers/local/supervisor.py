"""Plays the cluster for the `local` scheduler: starts the nodes, and replaces one that dies or leaves."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from components.lifecycle import exit_codes, lifeline
from components.lifecycle.restarts import Restarts
from components.preparation import scratch
from launcher.gpus import node_environment, visible_gpus
from trainer.process import stop_signals
from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission, open_submission
from trainer.run.liveness import present
from trainer.run.records import Failure, Outcome, State
from trainer.storage import StorageError

RETURN_SECONDS = 2.0


@dataclass
class NodeSlot:
    index: int
    restarts: Restarts
    agent: subprocess.Popen[bytes] | None = None
    left: bool = False
    told: signal.Signals | None = None

    @property
    def name(self) -> str:
        return f"node{self.index}"


class Supervisor:
    def __init__(self, submission: Submission, gpus: Sequence[str] = (), runs_on_host: int = 1) -> None:
        self._submission, self._resources = submission, submission.config.resources
        forgiven = submission.config.recovery.max_failures
        self._slots = [
            NodeSlot(index, Restarts(forgiven, RETURN_SECONDS)) for index in range(self._resources.nodes.max)
        ]
        self._wanted, self._nodes_on_host = len(self._slots), len(self._slots) * runs_on_host
        self._set_aside: set[str] = set()
        self._gpus = gpus or (visible_gpus() if self._resources.gpus_per_node else [])
        self._ending: State | None = None
        self._error: Failure | None = None
        self._all_leaving = False

    def run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self._end("cancelled"))
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, lambda *_: self._end("preempted"))
        stop_signals.let_in()
        threading.Thread(target=self._watch_folder, name="folder-watch", daemon=True).start()
        while not self._ending or any(slot.agent for slot in self._slots):
            wanted, idle = self._wanted, self._set_aside
            serving = [slot for slot in self._slots if slot.name not in idle][:wanted]
            for slot in self._slots:
                self._tend(slot, is_wanted=slot in serving or slot.name in idle)
            if all(slot.left and not slot.agent for slot in serving):
                self._end("preempted")
            time.sleep(0.02)
        with contextlib.suppress(StorageError):
            # It stands only if the nodes have recorded none.
            self._submission.end(Outcome(state=self._ending, error=self._error))

    def _tend(self, slot: NodeSlot, *, is_wanted: bool) -> None:
        unwanted = self._ending or not is_wanted
        if slot.agent is None:
            if not unwanted and slot.restarts.due and not (slot.left and self._all_leaving):
                slot.agent, slot.left, slot.told = self._start(slot), False, None
                slot.restarts.started()
        elif (code := slot.agent.poll()) is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(slot.agent.pid, signal.SIGKILL)
            slot.agent = None
            self._note_exit(slot, code)
        elif unwanted:
            number = signal.SIGTERM if self._ending in (None, "preempted") else signal.SIGINT
            if slot.told != number:
                slot.told = number
                slot.agent.send_signal(number)

    def _note_exit(self, slot: NodeSlot, code: int) -> None:
        slot.restarts.exited(code)
        if code in (exit_codes.OVER, exit_codes.FAILED):
            lost = Failure(kind="lost", message="A node ended the run, and could not record why.")
            self._end(*(("failed", lost) if code == exit_codes.FAILED else ("cancelled",)))
        elif exit_codes.has_left(code):
            slot.left = not slot.told
        elif slot.restarts.exhausted:
            self._end("failed", Failure(kind="lost", message=f"The agent keeps exiting with code {code}."))

    def _start(self, slot: NodeSlot) -> subprocess.Popen[bytes]:
        environment = os.environ | {"LAUNCHER_ADDRESS": "127.0.0.1"}
        if per_node := self._resources.gpus_per_node:
            environment |= node_environment(self._gpus, per_node, slot.index)
        run = [self._submission.run.url, str(self._submission.number)]
        options = ["--name", slot.name, "--nodes-on-host", str(self._nodes_on_host), "--lifeline"]
        command = [*PYTHON, "-m", "components.agent", *run, *options]
        with stop_signals.held_back():
            return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0)

    def _watch_folder(self) -> None:
        while True:
            time.sleep(0.5)
            with contextlib.suppress(StorageError):
                wanted = self._submission.requests().nodes or self._wanted
                some_left = any(slot.left for slot in self._slots)
                if some_left or wanted < len(self._slots):  # Otherwise it is not worth a listing.
                    self._set_aside = {one.node for one in self._submission.bad_nodes()}
                self._wanted = wanted
                progress = self._submission.progress() if some_left else None
                self._all_leaving = progress is not None and progress.activity in ("stopping", "preempted")

    def _end(self, state: State, error: Failure | None = None) -> None:
        if self._ending is None or (self._ending == "preempted" and state == "failed"):
            self._ending, self._error = state, error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("submission", type=int)
    parser.add_argument("--lifeline", action="store_true")
    parser.add_argument("--gpu", action="append", default=[])
    parser.add_argument("--runs-on-host", type=int, default=1, help="how many runs share these cores")
    arguments = parser.parse_args()
    if arguments.lifeline:
        lifeline.hold()
    submission = open_submission(arguments.run, arguments.submission)
    with present(submission):
        Supervisor(submission, arguments.gpu, arguments.runs_on_host).run()
        scratch.sweep()  # What killed nodes left.
    return 0


if __name__ == "__main__":
    sys.exit(main())
