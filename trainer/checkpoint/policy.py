"""When to save.

Every worker must come to the same answer, and their clocks differ. So `SaveTimer` only makes a worker's
votes, and `decide` is a pure function of the summed votes and of what all workers know alike.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainer.config.model import Checkpoint


class Action(enum.Enum):
    NOTHING = enum.auto()
    POSTPONE = enum.auto()
    """Save at the first step at which nothing stands in the way."""
    SAVE = enum.auto()
    """Take a snapshot now. It replaces one that is still uploading."""
    WAIT_THEN_SAVE = enum.auto()
    """Hold training up until the upload is committed, and then take a snapshot."""


@dataclass(frozen=True, kw_only=True)
class Situation:
    saved: bool = False
    """This very state is committed or uploading."""
    required: bool = False
    """It is a best or a permanent step, or training is about to pause or end."""
    due: bool = False
    """`checkpoint.every` has come round, now or at a step whose save was postponed or lost."""
    awaits_audit: bool = False
    """The run audits, and has not audited this step. A faulty device may have spoiled it."""
    uploading: bool = False
    upload_is_kept: bool = False
    """The upload is of a permanent step, or of one that is still a best."""
    upload_is_overdue: bool = False


def decide(now: Situation) -> Action:
    if now.saved or not (now.required or now.due):
        return Action.NOTHING
    if not now.required and (now.uploading or now.awaits_audit):
        return Action.POSTPONE
    if not now.uploading:
        return Action.SAVE
    return Action.WAIT_THEN_SAVE if now.upload_is_kept or now.upload_is_overdue else Action.SAVE


class SaveTimer:
    """The times that bear on saving, by one worker's clock."""

    def __init__(self, settings: Checkpoint, clock: Callable[[], float]) -> None:
        self._clock, self._max_age = clock, settings.max_age
        self._period = float(settings.every.amount) if settings.every.unit == "seconds" else math.inf
        self._last_snapshot = clock()
        self._waiting_since = math.inf

    def snapshot_taken(self) -> None:
        self._last_snapshot = self._clock()

    def upload_started(self) -> None:
        """One that replaces an unfinished upload inherits its wait."""
        self._waiting_since = min(self._waiting_since, self._clock())

    def committed(self) -> None:
        self._waiting_since = math.inf

    @property
    def rang(self) -> bool:
        return self._clock() - self._last_snapshot >= self._period

    @property
    def waited(self) -> float:
        """For how long some save has been waiting for the storage."""
        return max(0.0, self._clock() - self._waiting_since)

    @property
    def overdue(self) -> bool:
        """From here on, no snapshot replaces the one that is uploading, so that some save does finish."""
        return self.waited > self._max_age / 2

    @property
    def expired(self) -> bool:
        return self.waited > self._max_age
