"""Carries a run's ledger over a restart in which no worker survived."""

from trainer.run.folder import Submission
from trainer.run.records import KEPT, Ledger

LONGEST_AUTOMATIC_RESTART = 900.0
"""Under torchrun every restart is a new submission. One that comes later than this waited for a person."""


def reopen(
    submission: Submission, saved: Ledger | None, step: int, node_started: float, now: float
) -> Ledger:
    """The ledger of a run that goes on from `step`, whose checkpoint held `saved`."""
    progress = submission.run.last_progress()
    known = filter(None, (progress.ledger if progress else None, saved))
    last = max(known, key=lambda ledger: (ledger.generation, ledger.step, ledger.time), default=None)
    if last is None:
        return Ledger(step=step, seconds={"startup": max(0.0, now - node_started)})
    # Progress is written once a second, whereas the record of a crash has the very step.
    earlier = submission.run.submission(last.submission)
    crashes = (crash for crash in (earlier.failures() if earlier else ()) if crash.time > last.time)
    reached = max([last.step, *(crash.step - 1 for crash in crashes if crash.step)])
    ledger = rewound(last, saved, step, reached)

    same_submission, starting = last.submission == submission.number, max(0.0, now - node_started)
    if not same_submission and progress and progress.activity == "stopping":
        return ledger.charged("startup", starting)
    gap = max(0.0, now - last.time)
    return recovered(
        ledger, "restart", gap if same_submission or gap < LONGEST_AUTOMATIC_RESTART else starting
    )


def rewound(last: Ledger, saved: Ledger | None, step: int, reached: int) -> Ledger:
    """The steps after `step` are lost, so their time no longer counts as kept."""
    kept = {phase: saved.seconds.get(phase, 0.0) if saved else 0.0 for phase in KEPT}
    lost = max(0.0, last.kept_seconds - sum(kept.values()))
    redone = last.steps_redone + max(0, reached - step)
    return last.replace(step=step, steps_redone=redone, seconds=last.seconds | kept).charged("redone", lost)


def recovered(ledger: Ledger, cause: str, seconds: float) -> Ledger:
    recoveries = ledger.recoveries | {cause: ledger.recoveries.get(cause, 0) + 1}
    return ledger.replace(recoveries=recoveries, last_recovery_seconds=seconds).charged("recovery", seconds)
