"""Finds a group in which every worker waits for the others, as after a network fault that NCCL hides.

A worker cannot tell that from a slow peer by itself. So those that are at work keep leaving a new token in
the group's store, and one that waits gives up when the token stays the same.
"""

import contextlib
import threading
import uuid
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
            waiting_since, token = group.held_up_since, None
            with contextlib.suppress(RuntimeError):  # The store's host is gone.
                if waiting_since is None or seen is None:  # The first time too, or `get` would wait.
                    store.set("at-work", uuid.uuid4().hex)
                token = waiting_since and store.get("at-work")
            quiet_looks = quiet_looks + 1 if waiting_since and seen == (waiting_since, token) else 0
            seen = (waiting_since, token)
            # One more, since a peer may have worked on for a while after its last sign.
            if quiet_looks > _LOOKS:
                return on_stall()
        return None

    threading.Thread(target=watch, name="stall-watch", daemon=True).start()
