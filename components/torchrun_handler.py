"""The run-folder rendezvous for stock torchrun, so that no node of a user's own script is special either.

    torchrun --nnodes 2:4 --rdzv-backend run-folder --rdzv-id NAME --rdzv-conf storage=s3://bucket/runs ...

Further `--rdzv-conf` keys: `heartbeat_timeout` and `join_window` in seconds, `node` for the node's name, and
`submission`, whose higher number ends the groups of lower ones.
"""

import logging
import socket
from collections.abc import Callable

from torch.distributed import PrefixStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from components.network import Pulse
from components.process_group import own_address
from components.rendezvous.generation import Generation
from components.rendezvous.joining import Rendezvous
from components.rendezvous.messages import Rules, Verdict
from trainer.config.model import Checkpoint, Recovery
from trainer.run.folder import RunFolder
from trainer.storage import open_storage

BACKEND = "run-folder"
_logger = logging.getLogger(__name__)


class RunFolderHandler(RendezvousHandler):
    def __init__(self, parameters: RendezvousParameters) -> None:
        if not (storage := parameters.get("storage")):
            raise ValueError(
                f"The {BACKEND} backend needs --rdzv-conf storage=DIRECTORY or s3://bucket/prefix"
            )
        defaults = Recovery()
        self._run_id = parameters.run_id
        self._rules = Rules(
            parameters.min_nodes,
            parameters.max_nodes,
            float(parameters.get("heartbeat_timeout", defaults.heartbeat_timeout)),
            float(parameters.get("join_window", defaults.join_window)),
        )
        self._pulse = Pulse(parameters.get("node", socket.gethostname()), workers=1)
        self._pulse.living = frozenset([self._pulse.node.id])
        self._rendezvous = Rendezvous(
            RunFolder(open_storage(storage).child(parameters.run_id)),
            int(parameters.get("submission", 0)),
            self._rules,
            member_id=self._pulse.node.id,
            node=self._pulse.node,
            report=lambda _, message: _logger.warning(message),
            storage_patience=Checkpoint().max_age,
        )
        self._generation: Generation | None = None
        self._closed = False

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            if last := self._generation:
                last.propose(Verdict(cause="joined" if last.joining else "lost", joining=last.joining))
                member = self._rendezvous.member
                self._rendezvous.member = member.replace(since=member.since or last.number)
            self._generation = generation = self._rendezvous.join()
            assert generation and generation.roster and generation.rank is not None
            if len(generation.roster.nodes) < self._rules.min_nodes:
                while not (generation.newcomers.wait(0.05) or generation.ended.is_set()):
                    pass
                continue
            try:
                store = PrefixStore("torchrun", generation.connect())
                workers_store = RendezvousStoreInfo.build(generation.rank, store, own_address(generation))
            except RuntimeError:  # A member died meanwhile.
                continue
            return RendezvousInfo(store, generation.rank, len(generation.roster.members), workers_store)

    def num_nodes_waiting(self) -> int:
        """torchrun restarts its workers when this is positive, which a lost node calls for as well."""
        generation = self._generation
        return 0 if generation is None else len(generation.joining) or int(generation.ended.is_set())

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._closed = True
        self._pulse.living = frozenset()

    def shutdown(self) -> bool:
        self.set_closed()
        return True


def handler_factory() -> Callable[[RendezvousParameters], RendezvousHandler]:
    return RunFolderHandler
