"""Errors whose message is written for the user, and those that end a group."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

Fault = Literal["setup", "start", "health", "crashes", "differs", "replica", "audit", "slow"]
"""What can be wrong with a node."""


class FatalError(Exception):
    """Trying again cannot help: the run ends on every node, and commands print the message alone."""


class ConfigError(FatalError):
    """The spec, the task or a command's arguments are wrong. Commands exit with 2."""


class NonFiniteError(FatalError):
    """A loss, a gradient or the state became NaN or infinite."""


class DisagreementError(FatalError):
    """Workers differ in what must be the same, and no majority tells which is right."""

    def __init__(self, message: str, finding: str = "") -> None:
        super().__init__(message)
        self.finding = finding


class CheckpointError(FatalError):
    """A checkpoint cannot be read, or none could be written for too long."""


class GroupBroken(Exception):
    """A peer is lost. The step in flight has left no trace, and can be redone in another group."""


class NodeFault(Exception):
    """A check has found this worker's node wanting. Its agent sets it aside, if the run can spare it."""

    def __init__(self, fault: Fault, message: str, finding: str = "") -> None:
        """A `finding` that comes up on as many nodes as are left is not the nodes' fault after all."""
        super().__init__(message)
        self.fault, self.finding = fault, finding


class Outvoted(Exception):
    """Raised on all workers alike, when some of them have something else than the majority."""

    def __init__(self, faults: Mapping[int, NodeFault], *, taints_state: bool = False) -> None:
        """By rank. The state is tainted if they may have spoiled earlier steps with their gradients."""
        super().__init__()
        self.faults, self.taints_state = faults, taints_state


class StateDiscarded(Exception):
    """The state cannot be trusted. The worker starts again, from the last checkpoint."""


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wraps imports of packages that come with that extra, and says how to install one that is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the module {error.name}. In a checkout: pip install '.[{name}]'"
        ) from None
