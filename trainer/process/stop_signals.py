"""Signals that ask a process of a run to stop. A handler only sets a flag."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainer.process.status import Stop

STOP_SIGNALS = {signal.SIGINT: Stop.CANCEL, signal.SIGTERM: Stop.LEAVE, signal.SIGUSR1: Stop.LEAVE}


@contextlib.contextmanager
def handled_by(stop: Callable[[Stop], None]) -> Iterator[None]:
    """A process that the task forks gets the default handling back: a pool ends its own with SIGTERM."""
    owner = os.getpid()

    def on_signal(number: int, _: Any) -> None:
        if os.getpid() == owner:
            stop(STOP_SIGNALS[signal.Signals(number)])

    def reset_in_child() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is on_signal:
                signal.signal(number, signal.SIG_DFL)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    os.register_at_fork(after_in_child=reset_in_child)
    earlier = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
    let_in()
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A process that is started within this can finish importing: stop signals wait for its `let_in`."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def let_in() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
