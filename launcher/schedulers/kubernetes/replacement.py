"""What to change in a Job for its nodes that are set aside. These decisions are pure.

Such a node's pod stays, idle. Once it is labelled, it keeps the Job's other pods off its machine, and the Job
grows by an index in its place.
"""

from collections.abc import Collection, Sequence

from launcher.schedulers.kubernetes.diagnosis import has_ended, newest_pods
from launcher.schedulers.kubernetes.manifests import QUEUE_LABEL, SET_ASIDE_LABEL, Manifest, sized
from trainer.run.records import BadNode

REPLACED = "elastic-launcher/replaced"
"""On the Job: the indexes that it has grown for. So it grows once for each, however many commands follow."""


def idle_pods(pods: list[Manifest], bad_nodes: Sequence[BadNode]) -> dict[int, Manifest]:
    """By index. A later pod of an index has the same host name, so only the machine tells them apart."""
    bad = {(node.node, node.machine) for node in bad_nodes if node.machine}
    return {
        index: pod
        for index, pod in newest_pods(pods).items()
        if (f"node{index}", pod["spec"].get("nodeName")) in bad and not has_ended(pod)
    }


def label_changes(pods: list[Manifest], idle: Collection[Manifest]) -> dict[str, Manifest]:
    """By the pod's name. A node that was taken back loses its label."""
    return {
        pod["metadata"]["name"]: {"metadata": {"labels": {SET_ASIDE_LABEL: "true" if pod in idle else None}}}
        for pod in pods
        if (pod in idle) != (SET_ASIDE_LABEL in pod["metadata"]["labels"])
    }


def unreplaced(job: Manifest, idle: Collection[int]) -> list[int]:
    return sorted(index for index in set(idle) - _replaced(job) if index < job["spec"]["completions"])


def grown(job: Manifest, fewest: int, indexes: Collection[int]) -> Manifest:
    """Kubernetes refuses the change if the Job is no longer as it was read, as after a `scale`."""
    metadata = _noting({*_replaced(job), *indexes}) | {"resourceVersion": job["metadata"]["resourceVersion"]}
    return {"metadata": metadata, "spec": sized(job["spec"]["completions"] + len(indexes), fewest)}


def resized(nodes: int, fewest: int, lost: Collection[int], idle: Collection[int]) -> Manifest:
    size = sized(nodes, fewest, {*lost, *idle})
    return {"metadata": _noting([index for index in idle if index < size["completions"]]), "spec": size}


def growing_requeues(job: Manifest) -> bool:
    """Kueue ends all pods of a Job that changes its size, the labelled one too."""
    metadata = job["metadata"]
    elastic = metadata.get("annotations", {}).get("kueue.x-k8s.io/elastic-job") == "true"
    return QUEUE_LABEL in metadata.get("labels", {}) and not elastic


def _replaced(job: Manifest) -> set[int]:
    return set(map(int, job["metadata"].get("annotations", {}).get(REPLACED, "").split()))


def _noting(indexes: Collection[int]) -> Manifest:
    return {"annotations": {REPLACED: " ".join(map(str, sorted(indexes))) or None}}
