"""The containers of one submission, as bodies for the Engine API. Nothing here talks to an engine."""

import math
import os
from collections.abc import Sequence
from typing import Any

from launcher.schedulers import containers
from launcher.schedulers.base import Launch
from launcher.spec.model import Spec
from trainer.config.values import is_url

NODE_LABEL = "elastic-launcher/node"

_SHARED_MEMORY = 8 * 2**30
"""Only what is used counts. Docker's own 64 MB is too little for the batches of loader processes."""


def container_requests(
    launch: Launch, gpus: Sequence[str] = (), first_gpu: int = 0
) -> dict[str, dict[str, Any]]:
    """By the container's name. The secrets are still to be added to `Env`. `gpus` replace the indexes."""
    spec, job = launch.spec, containers.job_name(launch)
    nodes, variables = spec.resources.nodes.max, containers.node_variables(spec)[0]
    on_localhost = containers.is_loopback(containers.endpoint_in(variables))
    network = spec.docker.network or ("host" if on_localhost else "bridge")
    if network == "host":
        variables = {"LAUNCHER_ADDRESS": "127.0.0.1"} | variables
    labels = containers.MANAGED_BY | {containers.URL_LABEL: spec.run_url, containers.JOB_LABEL: job}
    return {
        f"{job}-node{index}": {
            "Image": containers.image_of(spec),
            "Entrypoint": ["python"],
            "Cmd": [*launch.agent_arguments(), "--name", f"node{index}", "--nodes-on-host", str(nodes)],
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "User": spec.docker.user or f"{os.getuid()}:{os.getgid()}",
            "Labels": labels | {NODE_LABEL: str(index)},
            "StopSignal": "SIGTERM",
            "StopTimeout": math.ceil(spec.recovery.grace_period) + containers.SECONDS_TO_EXIT,
            "HostConfig": _host_config(launch, _gpus(spec, index, gpus, first_gpu))
            | {"NetworkMode": network},
        }
        for index in range(nodes)
    }


def mounts(launch: Launch) -> list[dict[str, Any]]:
    spec, workdir = launch.spec, os.path.normpath(launch.workdir)
    by_target: dict[str, tuple[str, bool]] = {}
    if spec.docker.mount_spec_folder and workdir != "/":
        by_target[workdir] = (workdir, False)
    if (weights := spec.config().initial_weights) and not is_url(weights):
        by_target[weights] = (weights, True)
    by_target |= {folder: (folder, False) for folder in spec.folders()}
    for mount in spec.docker.mounts:
        source = os.path.normpath(launch.workdir / os.path.expanduser(mount.source))  # noqa: PTH111 (Path's raises)
        by_target[mount.path or source] = (source, mount.read_only)
    return [
        {"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}
        for target, (source, read_only) in by_target.items()
    ]


def _host_config(launch: Launch, gpus: Sequence[str]) -> dict[str, Any]:
    spec, resources = launch.spec, launch.spec.resources
    config: dict[str, Any] = {
        "Init": True,
        # Docker does not tell exit codes apart, but an agent of a run that has ended exits again at once.
        "RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": spec.recovery.max_failures + 1},
        "ShmSize": spec.docker.shared_memory or resources.memory or _SHARED_MEMORY,
        "Mounts": mounts(launch),
        "SecurityOpt": ["no-new-privileges"],
    }
    if not spec.docker.user:
        config["GroupAdd"] = [str(group) for group in sorted(os.getgroups())]
    if resources.memory:
        config["Memory"] = config["MemorySwap"] = resources.memory
    if resources.cpus:
        config["CpuShares"] = max(2, round(resources.cpus * 1024))
    if resources.gpus_per_node:
        config["DeviceRequests"] = [{"DeviceIDs": gpus, "Capabilities": [["gpu"]]}]
    return config


def _gpus(spec: Spec, index: int, named: Sequence[str], first: int) -> Sequence[str]:
    each, listed = spec.resources.gpus_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")
    indexes = [str(n) for n in range(first + each * spec.resources.nodes.max)]
    devices = listed.split(",") if listed else named or indexes
    return devices[first:][index * each : (index + 1) * each]
