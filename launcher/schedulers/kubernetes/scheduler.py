"""Submits the Job and asks after it. Every question is a request of its own, so there is no watch to lose."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import yaml

from launcher.schedulers import containers
from launcher.schedulers.base import Finding, JobState, Launch, Scheduler
from launcher.schedulers.kubernetes import manifests, replacement
from launcher.schedulers.kubernetes.diagnosis import diagnose, lost_indexes, newest_pods
from launcher.schedulers.kubernetes.manifests import Manifest
from launcher.schedulers.kubernetes.reach import check_reach
from trainer.errors import ConfigError, FatalError
from trainer.run.folder import Submission
from trainer.run.records import BadNode

if TYPE_CHECKING:
    from launcher.schedulers.kubernetes.api import Api

_SECONDS_TO_VANISH = 60.0
SECONDS_BETWEEN_REPLACEMENTS = 10.0
_MAY_NOT_LABEL = (
    "Nodes that are set aside are not replaced, since you may not patch pods, and a new pod could land on "
    "the same machine. `launcher doctor --scheduler kubernetes` says how to get that right."
)


class KubernetesScheduler(Scheduler):
    def __init__(self) -> None:
        self._apis: dict[tuple[str | None, str | None], Api] = {}
        self._next_replacement = 0.0
        self._told: set[str] = set()

    def check(self, launch: Launch) -> None:
        job = manifests.job(launch)
        check_reach(launch.spec, job)
        api = self._api_for(launch)
        earlier = api.get("jobs", name := job["metadata"]["name"])
        if earlier and _state(api, name).alive:
            raise ConfigError(
                f"The Job {name} of another run at {launch.spec.run_url} is still live. Give this run "
                f"another name, or end that one: kubectl delete job {name} -n {api.namespace}"
            )
        if not earlier:
            for resource, body in {"jobs": job, **_dependents(launch)}.items():
                api.create(resource, body, dry_run=True)

    def doctor(self, launch: Launch | None) -> Iterator[Finding]:
        api = self._api_for(launch) if launch else self._api(None, None)
        from launcher.schedulers.kubernetes.checkup import check_access, check_fabric, check_gpus

        yield from check_access(api)
        if launch:
            yield from check_gpus(api, launch.spec)
            yield from check_fabric(launch.spec, manifests.job(launch))
        yield from super().doctor(launch)

    def render(self, launch: Launch) -> str:
        documents = [manifests.job(launch), manifests.network_policy(launch)]
        text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000).rstrip()
        if not manifests.needs_secret(launch.spec):
            return text
        names = [*manifests.variables(launch.spec)[1]]
        names += ["your AWS keys"] if launch.spec.kubernetes.copy_credentials else []
        return f"# Submit also creates the Secret {containers.job_name(launch)}: {', '.join(names)}.\n{text}"

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        api, name, dependents = self._api_for(launch), containers.job_name(launch), _dependents(launch)
        _remove_finished(api, name)
        try:
            # The Job comes first, so that the others are never without an owner to be deleted with.
            uid = api.create("jobs", manifests.job(launch))["metadata"]["uid"]
            for resource, body in dependents.items():
                owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
                api.create(resource, manifests.merged(body, {"metadata": {"ownerReferences": [owner]}}))
        except BaseException:
            with contextlib.suppress(FatalError):
                api.delete("jobs", name)
            raise
        return {"context": api.context, "server": api.server, "namespace": api.namespace, "job": name}

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        return _state(self._api_of(handle), handle["job"])

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        self._api_of(handle).delete("jobs", handle["job"])

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        api, name = self._api_of(handle), handle["job"]
        job, pods = api.get("jobs", name) or {}, _pods(api, name)
        idle = replacement.idle_pods(pods, submission.bad_nodes())
        if not _label(api, pods, idle):
            print(_MAY_NOT_LABEL, file=sys.stderr)
            idle = {}
        fewest = submission.config.resources.nodes.min
        api.patch("jobs", name, replacement.resized(nodes, fewest, lost_indexes(job, pods), idle))

    def replace_bad_nodes(self, submission: Submission, handle: dict[str, Any]) -> list[str]:
        if time.monotonic() < self._next_replacement:
            return []
        self._next_replacement = time.monotonic() + SECONDS_BETWEEN_REPLACEMENTS
        bad_nodes = submission.bad_nodes()
        try:
            fewest = submission.config.resources.nodes.min
            news = _replace(self._api_of(handle), handle["job"], bad_nodes, fewest)
        except FatalError as error:
            news = [f"Nodes that are set aside cannot be replaced just now: {error}"] if bad_nodes else []
        untold = [line for line in news if line not in self._told]
        self._told.update(untold)
        return untold

    def logs(self, submission: Submission, handle: dict[str, Any]) -> Iterator[str]:
        with contextlib.suppress(FatalError):  # The cluster may be gone, and the run's own logs still count.
            api = self._api_of(handle)
            for index, pod in newest_pods(_pods(api, handle["job"])).items():
                with contextlib.suppress(FatalError):  # It has not started.
                    lines = api.log(pod["metadata"]["name"], manifests.CONTAINER).splitlines()
                    yield from (f"[node{index}] {line}" for line in lines)

    def _api_for(self, launch: Launch) -> "Api":
        return self._api(launch.spec.kubernetes.context, launch.spec.kubernetes.namespace)

    def _api_of(self, handle: dict[str, Any]) -> "Api":
        """Another machine may know the cluster by another name, and even at another address."""
        from launcher.schedulers.kubernetes.api import has_context

        context = handle["context"] if handle["context"] and has_context(handle["context"]) else None
        api = self._api(context, handle["namespace"])
        # A Job that is missing from the wrong cluster must not pass for ended.
        if api.server != handle["server"] and not api.get("jobs", handle["job"]):
            raise FatalError(
                f"The run was submitted to {handle['server']}, and your kubeconfig leads to {api.server}."
            )
        return api

    def _api(self, context: str | None, namespace: str | None) -> "Api":
        from launcher.schedulers.kubernetes.api import Api  # Slow to import, and a dry run does without.

        if (context, namespace) not in self._apis:
            self._apis[context, namespace] = Api(context, namespace)
        return self._apis[context, namespace]


class _Dumper(yaml.SafeDumper):
    """Quotes what kubectl's YAML reader, unlike ours, would take for a number or a truth value."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        doubtful = text.lower() in ("y", "n") or text.lstrip("+-.")[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dependents(launch: Launch) -> dict[str, Manifest]:
    spec = launch.spec
    objects = {"networkpolicies": manifests.network_policy(launch)}
    if manifests.needs_secret(spec):
        keys = containers.own_credentials(spec) if spec.kubernetes.copy_credentials else {}
        objects["secrets"] = manifests.secret(launch, keys | manifests.variables(spec)[1])
    return objects


def _remove_finished(api: "Api", name: str) -> None:
    """A run whose folder was deleted starts again at submission 1, and that Job may still be kept."""
    deadline = time.monotonic() + _SECONDS_TO_VANISH
    while api.get("jobs", name):
        if time.monotonic() > deadline:
            raise FatalError(f"The finished Job {name} is in the way, and Kubernetes does not remove it.")
        api.delete("jobs", name)
        time.sleep(0.5)


def _replace(api: "Api", name: str, bad_nodes: list[BadNode], fewest: int) -> list[str]:
    job, pods = api.get("jobs", name), _pods(api, name)
    idle = replacement.idle_pods(pods, bad_nodes)
    if not _label(api, pods, idle):
        return [_MAY_NOT_LABEL]
    if job is None or not (indexes := replacement.unreplaced(job, idle)):
        return []
    if replacement.growing_requeues(job):
        return [
            "Nodes that are set aside are not replaced, since Kueue would send the run back to its queue."
        ]
    api.patch("jobs", name, replacement.grown(job, fewest, indexes))
    return [
        f"A new pod replaces node{index}, and avoids {idle[index]['spec']['nodeName']}." for index in indexes
    ]


def _label(api: "Api", pods: list[Manifest], idle: dict[int, Manifest]) -> bool:
    """Gives the label to just the idle pods. False if that takes a right which the user lacks."""
    changes = replacement.label_changes(pods, idle.values())
    if changes and not api.may("patch", "pods"):
        return False
    for name, change in changes.items():
        api.patch("pods", name, change)
    return True


def _pods(api: "Api", job: str) -> list[Manifest]:
    return api.find("pods", labelSelector=f"batch.kubernetes.io/job-name={job}")


def _state(api: "Api", job: str) -> JobState:
    def latest_warning(thing: Manifest) -> str | None:
        events = api.find(
            "events", fieldSelector=f"involvedObject.uid={thing['metadata']['uid']},type=Warning"
        )
        last = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return f"{last['reason']}: {last['message']}" if last else None

    return diagnose(api.get("jobs", job), _pods(api, job), latest_warning)
