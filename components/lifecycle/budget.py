"""How many crashes a run is forgiven. Every agent reads the same records, so the count is the whole run's."""

from collections.abc import Iterable, Sequence

from trainer.run.records import Failure, Progress

REAL_PROGRESS_STEPS = 10
"""How far past its furthest crash a run must get for its record to be cleared."""
FATAL = ("fatal", "config")
"""The kinds of failure that are never retried."""
CRASHES_OF_A_BAD_NODE = 3
"""In a row, with no step completed in between."""
LONGEST_BACKOFF_SECONDS = 30.0
_LONGEST_STALL_SECONDS = 9.0


def streak(failures: Iterable[Failure]) -> list[Failure]:
    """The first failure of each incident since the last real progress. Its head is the root cause."""
    incidents: dict[str, Failure] = {}
    furthest = 0
    for failure in failures:
        step = failure.step or 0
        if step >= furthest + REAL_PROGRESS_STEPS:
            incidents = {}
        furthest = max(furthest, step)
        incidents.setdefault(failure.incident, failure)
    return list(incidents.values())


def is_the_nodes_fault(latest: Failure, failures: Sequence[Failure], in_a_row: int, forgiven: int) -> bool:
    """Whether its node keeps failing, at work that has not failed elsewhere. It is among `failures`."""
    if latest.kind in FATAL or latest.step is None:
        return False
    if any(
        one.step == latest.step and one.node != latest.node and one.incident != latest.incident
        for one in failures
    ):
        return False
    counted = {one.incident for one in streak(failures)}
    own = counted & {one.incident for one in failures if one.node == latest.node}
    return in_a_row >= CRASHES_OF_A_BAD_NODE or (len(counted) > forgiven and len(own) > 1)


def goes_on_regardless(progress: Progress, now: float, refresh_seconds: float = 1.0) -> bool:
    """Whether others are training. A worker that then cannot even start is on a bad node, not a bad run."""
    return progress.activity == "training" and now - progress.time < refresh_seconds + _LONGEST_STALL_SECONDS


def backoff_seconds(crashes_in_a_row: int) -> float:
    if crashes_in_a_row <= 1:
        return 0.0
    return float(min(0.5 * 2 ** min(crashes_in_a_row - 2, 10), LONGEST_BACKOFF_SECONDS))
