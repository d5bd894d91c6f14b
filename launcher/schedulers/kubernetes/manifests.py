"""The objects of one submission, as plain data. Nothing here talks to a cluster."""

import base64
import math
import os
from collections.abc import Collection
from typing import Any

from components.lifecycle import exit_codes
from launcher.schedulers import containers
from launcher.schedulers.base import Launch
from launcher.spec.model import Spec
from launcher.spec.sections.kubernetes import Volume

Manifest = dict[str, Any]

CONTAINER = "trainer"
SET_ASIDE_LABEL = "elastic-launcher/set-aside"
"""No further pod of the Job is placed on the machine of a pod that has it."""
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
NO_FAULT_EXIT_CODES = (exit_codes.LEFT, 143)
"""143 is a SIGTERM that came before the agent could handle it."""

_FEWEST_POD_RETRIES = 3
"""A pod that is deleted by force, or before it started, looks like a crash, and must not end the run."""

# A mesh's proxy accepts connections on behalf of a dead peer, and holds up those whose server speaks first.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def job(launch: Launch) -> Manifest:
    spec, nodes = launch.spec, launch.spec.resources.nodes
    metadata = _metadata(launch)
    metadata["annotations"] = spec.kubernetes.annotations | metadata["annotations"]
    if queue := spec.kubernetes.queue:
        metadata["labels"][QUEUE_LABEL] = queue

    def on_exit(action: str, *codes: int) -> Manifest:
        return {
            "action": action,
            "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": list(codes)},
        }

    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "completionMode": "Indexed",
            **sized(nodes.max, nodes.min),
            # An agent exits with 0 only once the run is over, and then pending pods have nothing to wait for.
            "successPolicy": {"rules": [{"succeededCount": 1}]},
            # Agents count the task's crashes. This only ends pods that keep dying whole. It is per index,
            # since the delay before a replacement doubles with every loss that shares the count.
            "backoffLimitPerIndex": max(spec.recovery.max_failures, _FEWEST_POD_RETRIES),
            # With this, Kubernetes replaces a pod only once it has ended, which on a dead machine it never
            # does. Without it, every eviction would spend the limit above.
            "podFailurePolicy": {
                "rules": [
                    on_exit("FailJob", exit_codes.FAILED),
                    on_exit("Ignore", *NO_FAULT_EXIT_CODES),
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                ]
            },
            "ttlSecondsAfterFinished": math.ceil(spec.kubernetes.keep_finished),
            "template": merged(_pod_template(launch), spec.kubernetes.pod_template),
        },
    }


def sized(nodes: int, fewest: int, lost: Collection[int] = ()) -> Manifest:
    """What gives a Job that many nodes beside its `lost` indexes, and ends it if it cannot keep `fewest`."""
    indexes = nodes
    for index in sorted(lost):
        indexes += index < indexes
    return {"completions": indexes, "parallelism": indexes, "maxFailedIndexes": max(0, indexes - fewest)}


def network_policy(launch: Launch) -> Manifest:
    """Nodes use ephemeral ports and no authentication, so only their peers may reach them."""
    own_pods = {"matchLabels": {containers.JOB_LABEL: containers.job_name(launch)}}
    rules: list[Manifest] = [{"from": [{"podSelector": own_pods}]}]
    if port := launch.spec.metrics.port:
        rules.append({"ports": [{"protocol": "TCP", "port": port}]})
        if namespace := launch.spec.kubernetes.metrics_namespace:
            rules[-1]["from"] = [
                {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
            ]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(launch),
        "spec": {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": rules},
    }


def secret(launch: Launch, values: dict[str, str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _metadata(launch),
        "immutable": True,
        "data": {name: base64.b64encode(os.fsencode(value)).decode() for name, value in values.items()},
    }


def variables(spec: Spec) -> tuple[dict[str, str], dict[str, str]]:
    return containers.node_variables(spec, spec.kubernetes.s3_endpoint)


def needs_secret(spec: Spec) -> bool:
    return spec.kubernetes.copy_credentials or bool(variables(spec)[1])


def merged(base: Any, overlay: Any) -> Any:
    """Mappings merge by key, and null removes one. Lists of named entries merge by name. Others replace."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        both = base | {key: merged(base.get(key), value) for key, value in overlay.items()}
        # Replacing these would drop entries that hold the Job's name, which no overlay can know.
        for key in ("envFrom", _REQUIRED):
            if isinstance(base.get(key), list) and isinstance(overlay.get(key), list):
                both[key] = base[key] + overlay[key]
        return {key: value for key, value in both.items() if value is not None}
    if _is_named_list(base) and _is_named_list(overlay):
        changes = {entry["name"]: entry for entry in overlay}
        kept = [merged(entry, changes.get(entry["name"], {})) for entry in base]
        return kept + [entry for entry in overlay if all(entry["name"] != old["name"] for old in base)]
    return overlay


def _is_named_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in value
    )


def _metadata(launch: Launch) -> Manifest:
    return _without_empty(
        name=containers.job_name(launch),
        namespace=launch.spec.kubernetes.namespace,
        labels=_labels(launch),
        annotations={containers.URL_LABEL: launch.spec.run_url},
    )


def _labels(launch: Launch) -> dict[str, str]:
    return containers.MANAGED_BY | {
        containers.RUN_LABEL: containers.stem(launch.spec.name),
        containers.JOB_LABEL: containers.job_name(launch),
    }


def _pod_template(launch: Launch) -> Manifest:
    spec, settings = launch.spec, launch.spec.kubernetes
    scraping = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(spec.metrics.port),
        "prometheus.io/path": "/metrics",
    }
    tolerations = [
        _without_empty(operator="Exists" if one.value is None else "Equal", **one.model_dump())
        for one in settings.tolerations
    ]
    if spec.resources.gpus_per_node:
        tolerations.append({"key": settings.gpu_resource, "operator": "Exists", "effect": "NoSchedule"})
    volumes = _volumes(spec)
    # The template of a running Job cannot change, so it names bad machines by way of a label on their pods.
    bad_pods = {containers.JOB_LABEL: containers.job_name(launch), SET_ASIDE_LABEL: "true"}
    bad_machines = {"labelSelector": {"matchLabels": bad_pods}, "topologyKey": "kubernetes.io/hostname"}
    return {
        "metadata": {
            "labels": _labels(launch) | _NO_MESH_LABELS,
            "annotations": (scraping if spec.metrics.port else {}) | _NO_MESH_ANNOTATIONS,
        },
        "spec": _without_empty(
            restartPolicy="Never",
            terminationGracePeriodSeconds=math.ceil(spec.recovery.grace_period) + containers.SECONDS_TO_EXIT,
            # The pod's own init is then PID 1 and reaps orphans, whatever the image has.
            shareProcessNamespace=True,
            automountServiceAccountToken=False,
            enableServiceLinks=False,
            serviceAccountName=settings.service_account,
            imagePullSecrets=[{"name": name} for name in settings.pull_secrets],
            priorityClassName=settings.priority_class,
            nodeSelector=settings.node_selector,
            affinity={"podAntiAffinity": {_REQUIRED: [bad_machines]}},
            tolerations=tolerations,
            securityContext={
                "runAsNonRoot": True,
                "runAsUser": settings.user,
                "runAsGroup": settings.user,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            containers=[_container(launch, [mount for _, mount in volumes])],
            volumes=[volume for volume, _ in volumes],
        ),
    }


def _container(launch: Launch, mounts: list[Manifest]) -> Manifest:
    spec = launch.spec
    secrets = [*spec.kubernetes.secrets, *([containers.job_name(launch)] if needs_secret(spec) else [])]
    return _without_empty(
        name=CONTAINER,
        image=containers.image_of(spec),
        imagePullPolicy=spec.kubernetes.pull_policy,
        command=["python"],
        args=[*map(_literal, launch.agent_arguments()), "--name", "node$(JOB_COMPLETION_INDEX)"],
        env=[
            *({"name": name, "value": _literal(value)} for name, value in variables(spec)[0].items()),
            {"name": "LAUNCHER_MACHINE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        envFrom=[{"secretRef": {"name": name}} for name in secrets],
        ports=[{"name": "metrics", "containerPort": spec.metrics.port}] if spec.metrics.port else [],
        resources=_resources(spec),
        volumeMounts=mounts,
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _resources(spec: Spec) -> Manifest:
    """CPUs have no limit: throttling one worker would hold up all."""
    asked = spec.resources
    limits = {"memory": _quantity(asked.memory), spec.kubernetes.gpu_resource: asked.gpus_per_node or None}
    cpu = asked.cpus and f"{max(1, round(asked.cpus * 1000))}m"
    return _without_empty(requests=_without_empty(cpu=cpu, **limits), limits=_without_empty(**limits))


def _volumes(spec: Spec) -> list[tuple[Manifest, Manifest]]:
    """Each volume with its mount. The user's take the place of ours at the same path."""
    shared_memory = _without_empty(medium="Memory", sizeLimit=_quantity(spec.kubernetes.shared_memory))
    by_path: dict[str, tuple[Manifest, Manifest]] = {
        "/dev/shm": ({"name": "shared-memory", "emptyDir": shared_memory}, {"name": "shared-memory"}),
        "/tmp": ({"name": "scratch", "emptyDir": {}}, {"name": "scratch"}),
    }
    for index, volume in enumerate(spec.kubernetes.volumes):
        name = f"volume-{index}"
        mount = _without_empty(name=name, subPath=volume.sub_path, readOnly=volume.read_only or None)
        by_path[volume.path] = ({"name": name, **_source(volume)}, mount)
    return [(volume, mount | {"mountPath": path}) for path, (volume, mount) in by_path.items()]


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    return {"secret": {"secretName": volume.secret}}


def _quantity(size: int | None) -> str | None:
    if size is None:
        return None
    units = {"Gi": 2**30, "Mi": 2**20}
    return next((f"{size // unit}{name}" for name, unit in units.items() if size % unit == 0), str(size))


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _without_empty(**entries: Any) -> Manifest:
    return {key: value for key, value in entries.items() if value not in (None, [], {})}
