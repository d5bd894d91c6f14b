"""A worker that is told to stop has a grace period, and a hung peer or a long step must not use it up."""

import threading
import time
from collections.abc import Callable

from trainer.loop.voting import Voter
from trainer.process.status import WorkerStatus

_LOOKS = 20
"""Per grace period."""


def watch_grace_period(
    seconds: float, status: WorkerStatus, voter: Voter, give_up: Callable[[], None], done: threading.Event
) -> None:
    """Calls `give_up` from a thread if no step boundary comes in half of it. The rest is for the save."""

    def watch() -> None:
        told = None
        while not done.wait(seconds / _LOOKS):
            told = told or (time.monotonic() - seconds / _LOOKS if status.stop else None)
            if told and time.monotonic() - max(told, voter.counted_at) >= seconds / 2:
                give_up()
                status.out_of_time = True
                return

    threading.Thread(target=watch, name="grace-period", daemon=True).start()
