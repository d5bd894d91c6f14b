"""The run-folder rendezvous for stock torchrun, so that no node of a user's own script is special either.

    torchrun --nnodes 2:4 --rdzv-backend run-folder --rdzv-id NAME --rdzv-conf storage=s3://bucket/runs ...

docs/scripts.md lists the other `--rdzv-conf` keys. An agent gives `submission` in place of `storage`.
"""

import atexit
import contextlib
import logging
import os
import socket
import threading
import time
import uuid

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from components.rendezvous.generation import Generation
from components.rendezvous.joining import Rendezvous
from components.rendezvous.messages import Rules, Verdict
from components.rendezvous.network import LivenessServer, interface_of
from components.rendezvous.signing import fetch_key
from components.script.wrapper import GENERATION_VARIABLE
from trainer.config.model import Checkpoint, Recovery
from trainer.distributed import nccl_settings
from trainer.run.folder import RunFolder, open_submission
from trainer.storage import MissingObject, StorageError, open_storage
from trainer.storage.retry import retry_for

BACKEND = "run-folder"
_CLOSED_KEY = "closed"
"""Holds a new token whenever a job ends. So the next job with the same id starts afresh."""
_LOOK_SECONDS = 1.0
_SECONDS_TO_WIND_UP = 3.0
_logger = logging.getLogger(__name__)


class RunFolderHandler(RendezvousHandler):
    def __init__(self, parameters: RendezvousParameters) -> None:
        number, defaults = int(parameters.get("submission", 0)), Recovery()
        self._submission = open_submission(os.environ["LAUNCHER_RUN"], number) if number else None
        if self._submission:
            self._run = self._submission.run
        elif (storage := parameters.get("storage")) and parameters.run_id != "none":  # torchrun's default.
            self._run = RunFolder(open_storage(storage).child(parameters.run_id))
        else:
            raise ValueError(
                f"The {BACKEND} backend needs --rdzv-id NAME, and --rdzv-conf storage=DIRECTORY "
                "or storage=s3://bucket/prefix"
            )
        self._earlier_token = retry_for(self._closing_token, 60.0)
        self._run_id = parameters.run_id
        self._rules = Rules(
            parameters.min_nodes,
            parameters.max_nodes,
            float(parameters.get("heartbeat_timeout", defaults.heartbeat_timeout)),
            float(parameters.get("join_window", defaults.join_window)),
        )
        if parameters.local_addr:
            os.environ["LAUNCHER_ADDRESS"] = socket.gethostbyname(parameters.local_addr)
        key = retry_for(lambda: fetch_key(self._run, number), 60.0)
        self._liveness = LivenessServer(parameters.get("node", socket.gethostname()), 1, key)
        self._liveness.living = frozenset([self._liveness.node.id])
        self._rendezvous = Rendezvous(
            self._run,
            number,
            self._rules,
            member_id=self._liveness.node.id,
            node=self._liveness.node,
            report=lambda _, message: _say(message),
            storage_patience=Checkpoint().max_age,
        )
        self._generation: Generation | None = None
        self._closed = self._has_run = self._is_spare = False
        self._next_look = 0.0
        atexit.register(self._wind_up)  # After a signal, torchrun does not call `shutdown`.

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            self._leave()
            self._generation = generation = self._rendezvous.join(giving_up=self._give_up)
            if generation is None or self.is_closed():
                break
            assert generation.roster
            if (nodes := len(generation.roster.nodes)) < self._rules.min_nodes:
                _say(f"Waiting for more nodes: {nodes} of at least {self._rules.min_nodes} are here")
                while not (generation.newcomers.wait(0.05) or generation.ended.is_set()):
                    if self._seems_closed():
                        break
            elif info := _connect(generation):
                self._has_run = True
                return info
        if self._has_run and not self._submission:
            raise RendezvousClosedError("Another node has ended the job.")
        _say("The job is over")
        raise SystemExit(0)  # torchrun trips over its own RendezvousGracefulExitError.

    def num_nodes_waiting(self) -> int:
        """torchrun restarts its workers when this is positive, which a lost node calls for as well."""
        if (generation := self._generation) is None:
            return 0
        if generation.joining:
            self._leave()  # Now, so that all nodes stop their workers together and none sees a crash.
        return len(generation.joining) or int(generation.ended.is_set())

    def is_closed(self) -> bool:
        with contextlib.suppress(StorageError):
            if submission := self._submission:
                self._closed |= bool(submission.outcome() or submission.requests().cancel)
            else:
                self._closed |= self._closing_token() != self._earlier_token
        return self._closed

    def set_closed(self) -> None:
        """Ends the job for spares and survivors too. Under an agent, the submission's outcome does that."""
        if self._has_run and not self._closed and not self._submission:
            with contextlib.suppress(StorageError):
                self._run.storage.write(_CLOSED_KEY, uuid.uuid4().hex.encode())
        self._closed = True
        self._liveness.living = frozenset()

    def shutdown(self) -> bool:
        self.set_closed()
        return True

    def _leave(self) -> None:
        if last := self._generation:
            last.propose(Verdict(cause="joined" if last.joining else "lost", joining=last.joining))
            member = self._rendezvous.member
            self._rendezvous.member = member.replace(since=member.since or last.number)

    def _wind_up(self) -> None:
        """A thread that returns from a store call while Python shuts down aborts the process."""
        if generation := self._rendezvous.current:
            if generation.rank is None:
                generation.end()
            else:
                generation.propose(Verdict(cause="left", gone=(self._liveness.node.id,)))
        deadline = time.monotonic() + _SECONDS_TO_WIND_UP
        for thread in threading.enumerate():
            if thread.name.startswith(("generation-", "coordinator")):
                thread.join(max(0.0, deadline - time.monotonic()))

    def _give_up(self) -> bool:
        current = self._rendezvous.current
        if current and current.roster and current.rank is None and not self._is_spare:
            self._is_spare = len(current.roster.nodes) >= self._rules.max_nodes
            if self._is_spare:
                _say("The group is full, so this node waits as a spare")
        return self._seems_closed()

    def _seems_closed(self) -> bool:
        if time.monotonic() < self._next_look:
            return self._closed
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return self.is_closed()

    def _closing_token(self) -> bytes | None:
        try:
            return self._run.storage.read(_CLOSED_KEY)
        except MissingObject:
            return None


def _connect(generation: Generation) -> RendezvousInfo | None:
    """None if the generation ends first. A call to a frozen store never returns, hence the thread."""
    roster, rank, address = generation.roster, generation.rank, generation.own_address()
    assert roster and rank is not None
    found: list[RendezvousInfo] = []

    def exchange() -> None:
        with contextlib.suppress(RuntimeError):  # A member died meanwhile.
            store = generation.connect("torchrun")
            workers_store = RendezvousStoreInfo.build(rank, store, address)
            found.append(RendezvousInfo(store, rank, len(roster.members), workers_store))

    thread = threading.Thread(target=exchange, name="torchrun-store", daemon=True)
    thread.start()
    while thread.is_alive() and not generation.ended.is_set():
        thread.join(0.05)
    if not found:
        return None
    generation.report_address()
    # Workers inherit these. Left to itself, gloo goes by the hostname, which often means loopback.
    os.environ[GENERATION_VARIABLE] = str(generation.number)
    if interface := interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        nccl_settings.set_default("NCCL_SOCKET_IFNAME", f"={interface}")
    return found[0]


def _say(message: str) -> None:
    _logger.warning("%s: %s", BACKEND, message)
