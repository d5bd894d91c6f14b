"""What `launcher doctor` finds out about a cluster."""

import re
from collections.abc import Iterator

from launcher.schedulers.base import Finding
from launcher.schedulers.kubernetes.api import Api, Refused
from launcher.schedulers.kubernetes.manifests import CONTAINER, Manifest
from launcher.spec.model import Spec
from trainer.config.units import number_of

RIGHTS = {
    "jobs": ("create", "get", "patch", "delete"),
    "secrets": ("create",),
    "networkpolicies": ("create",),
    "pods": ("list", "patch"),
    "pods/log": ("get",),
    "events": ("list",),
}
"""What k8s/base/rbac.yaml grants."""
OLDEST_VERSION = (1, 31)
"""The first in which a Job has a success policy."""

_FABRIC_DEVICE = re.compile(
    r"rdma|infiniband|roce|mlnx|mellanox|sriov|hostdev|\b(efa|ib|hca)(\b|[\d_])", re.I
)
"""Administrators choose these names, so this knows only the usual ones."""
_NETWORK_ANNOTATIONS = {"k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces"}


def check_access(api: Api) -> Iterator[Finding]:
    version = api.version()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VERSION:
        yield Finding(
            "problem", f"Kubernetes {version} is too old.", "Use {}.{} or newer.".format(*OLDEST_VERSION)
        )
    else:
        yield Finding("ok", f"Kubernetes {version} answers at {api.server}.")
    lacking = [
        f"{verb} {resource}"
        for resource, verbs in RIGHTS.items()
        for verb in verbs
        if not api.may(verb, resource)
    ]
    if lacking:
        runs_work = lacking == ["patch pods"]
        effect = ", so a node that is set aside would not be replaced" if runs_work else ""
        yield Finding(
            "warning" if runs_work else "problem",
            f"In the namespace {api.namespace} you may not {', '.join(lacking)}{effect}.",
            f"Have an administrator run `kubectl apply -n {api.namespace} -k k8s` in a checkout, and bind "
            "the Role elastic-launcher-submitter to you.",
        )
    else:
        yield Finding("ok", f"You have every right that is needed in the namespace {api.namespace}.")


def check_gpus(api: Api, spec: Spec) -> Iterator[Finding]:
    wanted, kind, fewest = (
        spec.resources.gpus_per_node,
        spec.kubernetes.gpu_resource,
        spec.resources.nodes.min,
    )
    if not wanted:
        return
    try:
        machines = api.machines()
    except Refused:
        yield Finding(
            "warning",
            "You may not list the cluster's machines, so its GPUs were not counted.",
            "If there are too few, `launcher status` will say so.",
        )
        return
    room = sum(
        int(machine["status"].get("allocatable", {}).get(kind, 0)) // wanted
        for machine in machines
        if spec.kubernetes.node_selector.items() <= machine["metadata"].get("labels", {}).items()
    )
    text = f"The cluster's machines can hold {number_of(room, 'node')} with {wanted} {kind} each"
    if room >= fewest:
        yield Finding("ok", f"{text}.")
    else:
        yield Finding(
            "warning",
            f"{text}, and the run needs {fewest}.",
            "Unless the cluster adds machines on demand, lower resources.gpus or install the device plugin.",
        )


def check_fabric(spec: Spec, job: Manifest) -> Iterator[Finding]:
    if not spec.resources.gpus_per_node or spec.resources.nodes.max == 1:
        return
    template = job["spec"]["template"]
    container = next(one for one in template["spec"]["containers"] if one["name"] == CONTAINER)
    resources = container.get("resources", {})
    names = [*resources.get("limits", ()), *(one["mountPath"] for one in container.get("volumeMounts", ()))]
    has_network = _NETWORK_ANNOTATIONS & template.get("metadata", {}).get("annotations", {}).keys()
    if not (has_network or resources.get("claims") or any(map(_FABRIC_DEVICE.search, names))):
        yield Finding(
            "warning",
            "The pods ask for no RDMA or EFA device, so NCCL would fall back to TCP between nodes.",
            f"If the machines have one, add it to the limits of the container `{CONTAINER}` in "
            "kubernetes.pod_template, such as `vpc.amazonaws.com/efa: 4` or `rdma/hca: 1`. "
            "`kubectl describe node` lists its name. See docs/gpus.md#the-network-between-nodes.",
        )
