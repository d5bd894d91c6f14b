"""A stop signal that reaches a process of ours while it still imports must wait for its handler."""

import contextlib
import signal
from collections.abc import Iterator

from trainer.vitals import STOP_SIGNALS


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A process that is started within this begins with the stop signals blocked."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def let_in() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
