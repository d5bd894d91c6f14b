"""The `kubernetes` section of a spec."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from trainer.config.credentials import is_secret_variable
from trainer.config.section import Inside, Keys, Section
from trainer.config.units import Bytes, Seconds
from trainer.config.values import Endpoint


def _check_name(name: str) -> str:
    if len(name) > 253 or not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise ValueError("is no Kubernetes name; use lower-case letters, digits, '-' and '.'")
    return name


def _check_path(path: str) -> str:
    if not path.startswith("/") or not path.strip("/"):
        raise ValueError("must be an absolute path below /, such as /data")
    return posixpath.normpath(path)


_Name = Annotated[str, AfterValidator(_check_name)]
_Path = Annotated[str, AfterValidator(_check_path)]


class Volume(Section):
    """A folder in every pod, from one of `claim`, `config_map` and `secret`."""

    path: _Path
    """Where it is mounted."""
    claim: _Name | None = None
    """A PersistentVolumeClaim. Pods on several machines need one that they can share."""
    config_map: _Name | None = None
    """A ConfigMap, with a file for each key."""
    secret: _Name | None = None
    """A Secret, with a file for each key."""
    sub_path: str | None = None
    """The folder within the volume. Default: all of it."""
    read_only: bool = False
    """Whether writing is refused."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.claim, self.config_map, self.secret)) != 1:
            raise ValueError("needs exactly one of `claim`, `config_map` and `secret`")
        return self


class Toleration(Section):
    """A taint that does not keep the pods away."""

    shorthand = "key"

    key: str
    """The taint's key."""
    value: str | None = None
    """Default: any."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """Default: any."""


class KubernetesSettings(Section):
    """For `--scheduler kubernetes`."""

    context: str | None = None
    """A kubeconfig context. Default: the current one, or in a pod its service account."""
    namespace: _Name | None = None
    """Default: the context's."""
    secrets: tuple[_Name, ...] = ()
    """Secrets whose keys become environment variables, such as `AWS_ACCESS_KEY_ID`."""
    service_account: _Name | None = None
    """The pods' identity, for a cloud role that may use the bucket."""
    copy_credentials: bool = False
    """Puts the AWS keys that you submit with into a Secret that is deleted with the Job."""
    s3_endpoint: Endpoint | None = None
    """The store's URL as pods see it, if that differs from yours."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """When the image is pulled. Default: the cluster's rule."""
    pull_secrets: tuple[_Name, ...] = ()
    """Secrets that give access to the image's registry."""
    volumes: tuple[Volume, ...] = ()
    """Folders to mount."""
    shared_memory: Bytes | None = None
    """The most that `/dev/shm` may hold. It counts towards `resources.memory`."""
    gpu_resource: str = "nvidia.com/gpu"
    """What the cluster calls a GPU."""
    node_selector: dict[str, str] = Field(default={})
    """Labels that a machine must have."""
    tolerations: tuple[Toleration, ...] = ()
    """Taints to accept. That of `gpu_resource` is accepted whenever GPUs are asked for."""
    priority_class: _Name | None = None
    """A PriorityClass."""
    queue: _Name | None = None
    """A Kueue LocalQueue."""
    annotations: dict[str, str] = Field(default={})
    """Annotations of the Job, such as Kueue's. Those of its pods go under `pod_template`."""
    user: PositiveInt = 1000
    """The user and group id of the pods' processes."""
    metrics_namespace: _Name | None = None
    """The only namespace that may scrape `metrics.port`. Default: any."""
    keep_finished: Seconds = 86400.0
    """How long a finished Job and its pods stay to be looked at."""
    pod_template: dict[str, Any] = Field(default={})
    """Merged into the Job's pod template, for all else. The container's name is `trainer`."""

    @field_validator("volumes")
    @classmethod
    def _have_a_path_each(cls, volumes: tuple[Volume, ...]) -> tuple[Volume, ...]:
        paths = [volume.path for volume in volumes]
        for index, path in enumerate(paths):
            if path in paths[:index]:
                raise Inside({(index, "path"): f"{path} is mounted twice; keep one"})
        return volumes

    @field_validator("pod_template")
    @classmethod
    def _is_a_pod_template(cls, template: dict[str, Any]) -> dict[str, Any]:
        causes: dict[Keys, str] = {
            (key,): "is no part of a pod template; put it under `metadata` or `spec`"
            for key in template.keys() - {"metadata", "spec"}
        }
        causes |= {
            (key,): "must hold `key: value` pairs"
            for key in template.keys() & {"metadata", "spec"}
            if not isinstance(template[key], dict)
        }
        causes |= dict.fromkeys(
            _secrets_in(template, ()),
            "looks like a secret, and the template is stored with the run; use `env`, or `valueFrom`",
        )
        if not causes:
            causes = dict.fromkeys(_nameless_in(template.get("spec", {})), "each entry needs a `name`")
        if causes:
            raise Inside(causes)
        return dict(json.loads(json.dumps(template, default=str)))


def _nameless_in(pod: dict[str, Any]) -> Iterator[Keys]:
    """Such a list would replace ours, and not be merged with it."""
    for key in pod.keys() & {"containers", "volumes"}:
        entries = pod[key] if isinstance(pod[key], list) else [None]
        if not all(isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries):
            yield ("spec", key)


def _secrets_in(value: Any, keys: Keys) -> Iterator[Keys]:
    if isinstance(value, dict):
        is_variable = keys[-2:-1] == ("env",) and value.get("value")
        if is_variable and is_secret_variable(str(value.get("name")), str(value["value"])):
            yield keys
        for key, item in value.items():
            yield from _secrets_in(item, (*keys, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _secrets_in(item, (*keys, index))
