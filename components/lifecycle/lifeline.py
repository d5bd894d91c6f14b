"""Ties a process's life to its parent's, even if the parent is killed with SIGKILL."""

import fcntl
import os
import select
import signal
import threading
from collections.abc import Callable


def hold(clean_up: Callable[[], None] = lambda: None, pipe: int = 0) -> None:
    """Kills this process's group when a pipe from the parent, by default standard input, closes."""

    def wait() -> None:
        while os.read(pipe, 1):
            pass
        clean_up()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


def hold_in_kernel(pipe: int) -> None:
    """The same for a process that may be stopped, or hold the GIL. Nothing may be written to the pipe."""
    if not hasattr(fcntl, "F_SETSIG"):  # Only Linux has it.
        return hold(pipe=pipe)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:  # It had closed already.
        os.killpg(0, signal.SIGKILL)
    return None
