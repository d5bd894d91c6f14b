"""Finds a group in which every worker waits for the others, as after a network fault that NCCL hides.

A worker cannot tell that from a slow peer by itself. So those that are at work keep raising a counter in the
group's store, and one that waits gives up when the counter stands still.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from trainer.distributed.group import Group

EVERYONE_WAITED = "every worker waited for the others for recovery.hang_timeout"
_LOOKS = 4
"""Per timeout. Counting looks, not seconds, keeps a thawed process calm."""


def watch_for_stall(group: Group, store: Any, timeout: float, on_stall: Callable[[], None]) -> None:
    """From a thread, until the group is broken or closed."""

    def watch() -> None:
        seen, quiet_looks = None, 0
        while not group.broken.wait(timeout / _LOOKS) and not group.closed.is_set():
            waiting_since, counter = group.waiting_since, None
            with contextlib.suppress(RuntimeError):  # The store's host is gone.
                counter = store.add("at-work", int(waiting_since is None))
            quiet_looks = quiet_looks + 1 if waiting_since and seen == (waiting_since, counter) else 0
            seen = (waiting_since, counter)
            # One more, since a peer may have worked on for a while after its last sign.
            if quiet_looks > _LOOKS:
                return on_stall()
        return None

    threading.Thread(target=watch, name="stall-watch", daemon=True).start()
