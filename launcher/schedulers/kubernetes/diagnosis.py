"""Reads a Job and its pods: whether it lives, and why nodes are not running."""

from collections.abc import Callable

from components import exit_codes
from launcher.schedulers.base import JobState
from launcher.schedulers.kubernetes.manifests import CONTAINER, NO_FAULT_EXIT_CODES, Manifest

LatestWarning = Callable[[Manifest], str | None]
"""The last warning event about an object. It costs a request, so it is asked only when nothing else tells."""

_INDEX = "batch.kubernetes.io/job-completion-index"
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


def diagnose(job: Manifest | None, pods: list[Manifest], latest_warning: LatestWarning) -> JobState:
    if job is None or job["metadata"].get("deletionTimestamp"):
        alive = job is not None or not all(map(_has_ended, pods))
        return JobState(alive, "The Job is being deleted." if alive else "The Job was deleted.")
    newest = newest_pods(pods)
    if _condition(job, "Complete"):
        return JobState(alive=False)
    if failed := _condition(job, "Failed"):
        crashes = {index: _crash(pod) for index, pod in newest.items()}
        return JobState(False, _by_cause(crashes) or _words(failed))
    if job["spec"].get("suspend"):
        return JobState(True, "The Job is suspended, by its queue or by hand.")
    nodes = range(job["spec"]["completions"])
    # Pods that are not created at all, as when a quota is spent, show only in the Job's events.
    unborn = latest_warning(job) if any(index not in newest for index in nodes) else None
    causes = {
        index: _trouble(newest[index], latest_warning) if index in newest else unborn for index in nodes
    }
    return JobState(True, _by_cause(causes))


def newest_pods(pods: list[Manifest]) -> dict[int, Manifest]:
    """By node."""
    by_age = sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], not _has_ended(pod)))
    return dict(sorted({int(pod["metadata"]["annotations"][_INDEX]): pod for pod in by_age}.items()))


def _trouble(pod: Manifest, latest_warning: LatestWarning) -> str | None:
    status = pod["status"]
    if _has_ended(pod):
        disruption = _condition(pod, "DisruptionTarget")
        return _words(disruption) if disruption else _crash(pod)
    if status["phase"] != "Pending":
        return None
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return _words(unscheduled)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY_WAITS:
            return _words(waiting)
    return latest_warning(pod)


def _crash(pod: Manifest) -> str | None:
    status = pod["status"]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        end = container["state"].get("terminated")
        if end is None or end["exitCode"] == exit_codes.OVER:
            continue
        if end.get("reason") == "OOMKilled":
            return "OOMKilled: it ran out of memory. Raise resources.memory."
        if end["exitCode"] in NO_FAULT_EXIT_CODES:
            return None
        last_words = end.get("message", "").strip().rpartition("\n")[2]
        who = "" if container["name"] == CONTAINER else f"{container['name']} "
        return f"{who}exited with code {end['exitCode']}{f': {last_words}' if last_words else ''}"
    return _words(status) or None


def _by_cause(causes: dict[int, str | None]) -> str | None:
    nodes: dict[str, list[str]] = {}
    for index, cause in causes.items():
        if cause:
            nodes.setdefault(cause, []).append(f"node{index}")
    lines = (
        f"{', '.join(names) if len(names) <= 3 else f'{len(names)} nodes'}: {cause}"
        for cause, names in nodes.items()
    )
    return "; ".join(lines) or None


def _has_ended(pod: Manifest) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def _condition(thing: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)


def _words(part: Manifest) -> str:
    return ": ".join(part[key] for key in ("reason", "message") if part.get(key))
