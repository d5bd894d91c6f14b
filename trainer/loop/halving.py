"""Successive halving. A sweep's trials leave their scores in one folder, and each decides for itself.

So it works while no submitter is there. No trial waits for another: one that is ahead of its rivals is
compared again at each later validation, with those that have caught up.
"""

import math
from collections.abc import Mapping, Sequence

from pydantic import Field

from trainer.distributed.group import Group
from trainer.process.status import WorkerStatus
from trainer.run.folder import SWEEPS, DamagedRecord, Submission, read_record
from trainer.run.journal import EventLog, finite_or_none
from trainer.run.records import Halving, Record
from trainer.storage import StorageError, open_storage
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import retry_for
from trainer.training.workload import Workload

_PATIENCE_SECONDS = 60.0


class Scores(Record):
    metric: str = ""
    by_step: dict[int, float | None] = Field(default={})
    """None for one that is not finite."""

    def in_order(self) -> list[float | None]:
        return [self.by_step[step] for step in sorted(self.by_step)]


def verdict(
    rule: Halving, own: Sequence[float | None], rivals: Sequence[Sequence[float | None]]
) -> str | None:
    """Why the trial stops, if it does. Each sequence has a trial's scores, validation by validation.

    Only the last rung that it has reached counts, so the best at the highest rung always goes on.
    """
    if len(own) < rule.after:
        return None
    rung = rule.after
    while rung * rule.factor <= len(own):
        rung *= rule.factor

    def badness(scores: Sequence[float | None]) -> float:
        score = scores[rung - 1]
        return math.inf if score is None else score if rule.mode == "min" else -score

    there = [rival for rival in rivals if len(rival) >= rung]
    better = sum(badness(rival) < badness(own) for rival in there)
    if better < math.ceil((len(there) + 1) / rule.factor):
        return None
    return f"at validation {rung}, {better} of {len(there) + 1} trials had a better {rule.metric}"


class Halver:
    def __init__(
        self, submission: Submission, workload: Workload, status: WorkerStatus, events: EventLog
    ) -> None:
        self._submission, self._workload, self._status, self._events = submission, workload, status, events

    def stops(self, group: Group, step: int, scores: Mapping[str, float]) -> bool:
        trial = self._submission.record.trial
        if not (trial and (rule := trial.halving) and rule.metric in scores and step):
            return False
        self._status.wait_for_others()
        return bool(group.decide(lambda: self._decide(trial.sweep, rule, step, scores[rule.metric])))

    def _decide(self, sweep: str, rule: Halving, step: int, score: float) -> bool:
        try:
            own, rivals = retry_for(
                lambda: self._exchange(sweep, rule.metric, step, score), _PATIENCE_SECONDS
            )
        except (StorageError, DamagedRecord) as error:
            self._events.record(
                "storage-error", f"The trial goes on without a comparison: {error}", step=step
            )
            return False
        reason = verdict(rule, own.in_order(), [rival.in_order() for rival in rivals])
        if reason is None or step >= self._workload.total_steps:
            return False
        self._events.record("halved", f"The sweep stops this trial: {reason}", step=step)
        return True

    def _exchange(self, sweep: str, metric: str, step: int, score: float) -> tuple[Scores, list[Scores]]:
        run = self._submission.run
        own_key = f"{run.name}.json"
        folder = open_storage(f"{run.location}/{SWEEPS}/{sweep}/scores", self._workload.config.s3)

        def read(key: str) -> Scores:
            found = read_record(folder, key, Scores)
            return found if found and found.metric == metric else Scores()

        # Those from this step on are of steps that were lost, or of a run of this name that was deleted.
        earlier = {at: one for at, one in read(own_key).by_step.items() if at < step}
        own = Scores(metric=metric, by_step=earlier | {step: finite_or_none(score)})
        folder.write(own_key, own.encode())
        return own, parallel_map(read, [one.key for one in folder.list() if one.key != own_key], threads=16)
