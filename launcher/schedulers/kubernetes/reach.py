"""Whether pods will be able to use the run's storage, as far as the spec tells."""

from pathlib import PurePosixPath

from launcher.schedulers import containers
from launcher.schedulers.kubernetes import manifests
from launcher.schedulers.kubernetes.manifests import Manifest
from launcher.spec.model import Spec
from trainer.config.values import is_url
from trainer.errors import ConfigError

_PRIVATE_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"}


def check_reach(spec: Spec, job: Manifest) -> None:
    pod = job["spec"]["template"]["spec"]
    container = next(one for one in pod["containers"] if one["name"] == manifests.CONTAINER)
    if is_url(spec.storage):
        _check_bucket(spec, pod, container)
    elif not _is_shared(PurePosixPath(spec.run_url), pod, container):
        raise ConfigError(
            f"Pods cannot reach the storage {spec.storage}, which is a folder of this machine. Use "
            "s3://bucket/prefix, or a volume that is writable at the same path here and in the pods "
            "(kubernetes.volumes)."
        )


def _check_bucket(spec: Spec, pod: Manifest, container: Manifest) -> None:
    plain, secret = manifests.variables(spec)
    if containers.is_loopback(endpoint := containers.endpoint_in(plain)):
        raise ConfigError(
            f"Pods cannot reach the store at {endpoint}, which is this machine. "
            "Set kubernetes.s3_endpoint to its URL inside the cluster."
        )
    referenced = len(container.get("envFrom", ())) > manifests.needs_secret(spec)
    names = {*secret, *(variable["name"] for variable in container.get("env", ()))}
    named = names & {"AWS_ACCESS_KEY_ID", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"}
    if not (referenced or named or "serviceAccountName" in pod or spec.kubernetes.copy_credentials):
        raise ConfigError(
            f"Pods would have no credentials for {spec.storage}. Under `kubernetes`, set one of:\n"
            "  secrets: [NAME]          a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY\n"
            "  service_account: NAME    one with a cloud role (`default`, if the machines have the role)\n"
            "  copy_credentials: true   your own keys, kept in the namespace for as long as the Job"
        )


def _is_shared(folder: PurePosixPath, pod: Manifest, container: Manifest) -> bool:
    mounts = [one for one in container.get("volumeMounts", ()) if folder.is_relative_to(one["mountPath"])]
    mount = max(mounts, key=lambda one: len(one["mountPath"]), default=None)
    if mount is None or mount.get("readOnly"):
        return False
    return any(one["name"] == mount["name"] and _PRIVATE_VOLUMES.isdisjoint(one) for one in pod["volumes"])
