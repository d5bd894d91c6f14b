"""Where no agent runs, a node's first worker serves the metrics of all its workers."""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.process.status import WorkerStatus
from trainer.reporting.metrics.collector import NodeCollector
from trainer.reporting.metrics.endpoint import serving
from trainer.run.folder import Submission
from trainer.storage.publisher import Publisher

if TYPE_CHECKING:
    from trainer.distributed.group import Group


@contextlib.contextmanager
def watched_status(submission: Submission, group: "Group", publisher: Publisher) -> Iterator[WorkerStatus]:
    """This worker's status, which shows on its node's endpoint. All workers must enter together."""
    own, on_node = _share_status(group)
    if min(on_node) != group.rank:
        yield own
        return
    host, config = socket.gethostname(), submission.config
    collector = NodeCollector(config.name, host, config.resources.gpus_per_node)
    for local_rank, status in enumerate(on_node.values()):
        collector.add_worker(local_rank, status)
    address = os.environ.get("LAUNCHER_ADDRESS") or ("127.0.0.1" if len(on_node) == group.size else host)
    with serving(collector, submission, publisher, address, functools.partial(print, flush=True)):
        yield own


def _share_status(group: "Group") -> tuple[WorkerStatus, dict[int, WorkerStatus]]:
    """Its own, and by rank those of its node. Their files are unlinked at once, so a kill leaves none."""
    if group.size == 1:
        own = WorkerStatus.from_buffer(mmap.mmap(-1, ctypes.sizeof(WorkerStatus)))  # For loader processes.
        return own, {0: own}
    with contextlib.ExitStack() as stack:
        path = ""
        with contextlib.suppress(OSError):
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="trainer-status-", buffering=0))
            if file.write(bytes(WorkerStatus())) == ctypes.sizeof(WorkerStatus):
                path = file.name
        on_node = {}
        for rank, (host, theirs) in enumerate(group.gather([socket.gethostname(), path])):
            if theirs and host == socket.gethostname():
                with contextlib.suppress(OSError), Path(theirs).open("r+b") as shared:
                    on_node[rank] = WorkerStatus.from_buffer(mmap.mmap(shared.fileno(), 0))
        group.sum([0])
    return on_node.setdefault(group.rank, WorkerStatus()), on_node
