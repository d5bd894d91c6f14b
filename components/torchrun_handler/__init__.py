"""The entry point of torchrun's `run-folder` backend.

torch loads it while its rendezvous package is being imported, so it must not import that package itself.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters


def handler_factory() -> "Callable[[RendezvousParameters], RendezvousHandler]":
    return _handler


def _handler(parameters: "RendezvousParameters") -> "RendezvousHandler":
    from components.torchrun_handler.handler import RunFolderHandler

    return RunFolderHandler(parameters)
