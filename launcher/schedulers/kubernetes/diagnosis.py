"""Reads a Job and its pods: whether it lives, and why nodes are not running."""

import time
from collections.abc import Callable
from datetime import datetime

from components.lifecycle import exit_codes
from launcher.schedulers.base import JobState
from launcher.schedulers.kubernetes.manifests import CONTAINER, NO_FAULT_EXIT_CODES, Manifest
from trainer.process.failures import LESS_MEMORY

LatestWarning = Callable[[Manifest], str | None]
"""The last warning event about an object. It costs a request, so it is asked only when nothing else tells."""

_INDEX = "batch.kubernetes.io/job-completion-index"
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_STAND_IN = "`launcher scale RUN N` makes up N nodes without it"
_SECONDS_TO_CONFIRM = 10.0
"""How long after a pod's grace period a living machine has reported its end."""


def diagnose(job: Manifest | None, pods: list[Manifest], latest_warning: LatestWarning) -> JobState:
    newest = newest_pods(pods)
    stranded = _by_cause({index: _stranded(pod) for index, pod in newest.items()})
    if job is None or job["metadata"].get("deletionTimestamp"):
        alive = job is not None or not all(map(has_ended, pods))
        return JobState(alive, stranded or ("The Job is being deleted." if alive else "The Job was deleted."))
    if _condition(job, "Complete"):
        return JobState(alive=False)
    if failed := _condition(job, "Failed"):
        crashes = {index: _crash(pod) for index, pod in newest.items()}
        return JobState(False, _by_cause(crashes) or _words(failed))
    if job["spec"].get("suspend"):
        suspended = "The Job is suspended, by its queue or by hand."
        return JobState(True, f"{suspended} {stranded}" if stranded else suspended)
    given_up = _failed_indexes(job)
    nodes = [index for index in range(job["spec"]["completions"]) if index not in given_up]
    # Pods that are not created at all, as when a quota is spent, show only in the Job's events.
    unborn = latest_warning(job) if any(index not in newest for index in nodes) else None
    causes = {
        index: _trouble(newest[index], latest_warning) if index in newest else unborn for index in nodes
    }
    for index in given_up:
        crash = _crash(newest[index]) if index in newest else None
        last = f" (last: {crash})" if crash else ""
        causes[index] = f"given up, as its pods kept dying{last}. {_STAND_IN}"
    return JobState(True, _by_cause(causes))


def lost_indexes(job: Manifest, pods: list[Manifest]) -> set[int]:
    """Those for which Kubernetes will start no pod by itself."""
    return _failed_indexes(job) | {index for index, pod in newest_pods(pods).items() if _stranded(pod)}


def newest_pods(pods: list[Manifest]) -> dict[int, Manifest]:
    """By node."""
    by_age = sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], not has_ended(pod)))
    return dict(sorted({int(pod["metadata"]["annotations"][_INDEX]): pod for pod in by_age}.items()))


def _trouble(pod: Manifest, latest_warning: LatestWarning) -> str | None:
    status = pod["status"]
    if has_ended(pod):
        disruption = _condition(pod, "DisruptionTarget")
        return _words(disruption) if disruption else _crash(pod)
    if stranded := _stranded(pod):
        return f"{stranded}. {_STAND_IN}"
    if status["phase"] != "Pending":
        return None
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return _words(unscheduled)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY_WAITS:
            return _words(waiting)
    return latest_warning(pod)


def _stranded(pod: Manifest) -> str | None:
    # The timestamp is when the grace period ends, not when it began.
    deadline, machine = pod["metadata"].get("deletionTimestamp"), pod.get("spec", {}).get("nodeName")
    if not deadline or not machine or has_ended(pod):
        return None
    if time.time() < datetime.fromisoformat(deadline).timestamp() + _SECONDS_TO_CONFIRM:
        return None
    return (
        f"the pod {pod['metadata']['name']} is stuck Terminating on {machine}, and is not replaced until it "
        f"ends. If that machine is dead, have an administrator run `kubectl delete node {machine}`"
    )


def _failed_indexes(job: Manifest) -> set[int]:
    """Kubernetes lists them as in `1,3-5`."""
    spans = (span.split("-") for span in job.get("status", {}).get("failedIndexes", "").split(",") if span)
    return {index for ends in spans for index in range(int(ends[0]), int(ends[-1]) + 1)}


def _crash(pod: Manifest) -> str | None:
    status = pod["status"]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        end = container["state"].get("terminated")
        if end is None or end["exitCode"] == exit_codes.OVER:
            continue
        if end.get("reason") == "OOMKilled":
            return f"OOMKilled: it ran out of memory. Raise resources.memory. {LESS_MEMORY}"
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


def has_ended(pod: Manifest) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def _condition(thing: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)


def _words(part: Manifest) -> str:
    return ": ".join(part[key] for key in ("reason", "message") if part.get(key))
