"""Asks a live run for a trace, through its folder, and waits for the answer."""

import contextlib
import time
import uuid
from datetime import datetime

from launcher.runs.status import brief_status
from launcher.schedulers import find_scheduler
from trainer.errors import ConfigError, FatalError
from trainer.run.folder import Submission, profile_keys, read_record
from trainer.run.records import Profile, ProfileRequest
from trainer.storage import StorageError

_SECONDS_AFTER_THE_END = 3.0


def take_profile(submission: Submission, steps: int) -> tuple[Profile, str]:
    """Also returns where the trace is."""
    request = ProfileRequest(steps=steps, id=f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
    run, keys, scheduler = submission.run, profile_keys(request), find_scheduler(submission.record.scheduler)
    live_at = time.monotonic()
    try:
        while (profile := read_record(run.storage, keys.summary, Profile)) is None:
            if brief_status(submission, scheduler).is_live:
                live_at = time.monotonic()
            elif time.monotonic() - live_at > _SECONDS_AFTER_THE_END:
                raise ConfigError(f"{run.name} has ended before it could trace a step.")
            # There is one request at a time, so that of another command gets its answer first.
            other = submission.profile_request()
            if other is None or read_record(run.storage, profile_keys(other).summary, Profile):
                submission.request_profile(request)
            time.sleep(1.0 if run.storage.metered else 0.2)
    finally:
        with contextlib.suppress(StorageError):
            if submission.profile_request() == request:
                submission.request_profile(None)
    if profile.error or not profile.steps:
        raise FatalError(
            f"No trace was taken: {profile.error or 'the workers regrouped meanwhile. Try again.'}"
        )
    return profile, f"{run.url}/{keys.trace}"
