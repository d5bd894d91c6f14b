"""Ties a process's life to its parent's, even if the parent is killed with SIGKILL."""

import os
import signal
import threading


def hold() -> None:
    """Kills this process's group when standard input, a pipe from the parent, closes."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()
