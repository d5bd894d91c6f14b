"""What the schedulers that run an image share: the job's name, its labels and a node's environment."""

import hashlib
import ipaddress
import json
import os
import re
from urllib.parse import urlsplit

from launcher.schedulers.base import Launch
from launcher.spec.model import Spec
from trainer.config.credentials import secrets_among
from trainer.config.values import is_url
from trainer.errors import ConfigError

MANAGED_BY = {"app.kubernetes.io/managed-by": "elastic-launcher"}
JOB_LABEL = "elastic-launcher/job"
RUN_LABEL = "elastic-launcher/run"
URL_LABEL = "elastic-launcher/url"

SECONDS_TO_EXIT = 15
"""What an agent gets beyond its workers' grace period, to write its last lines."""

_LONGEST_STEM = 36
"""Leaves room in a host name's 63 characters for the digest, the submission and the node."""
_PASSED_ON = ("AWS_EC2_METADATA_DISABLED",)


def image_of(spec: Spec) -> str:
    if not spec.image:
        raise ConfigError(
            "This scheduler needs an `image` in the spec: one that has elastic-launcher installed, "
            "such as the one that its Dockerfile builds."
        )
    return spec.image


def job_name(launch: Launch) -> str:
    """A DNS label. The digest keeps apart runs whose names differ only in what a label cannot hold."""
    digest = hashlib.sha256(os.fsencode(launch.spec.run_url)).hexdigest()[:8]
    return f"{stem(launch.spec.name)}-{digest}-{launch.number}"


def stem(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST_STEM].strip("-")


def node_variables(spec: Spec, endpoint: str | None = None) -> tuple[dict[str, str], dict[str, str]]:
    """The plain and the secret ones. A container has no AWS files, so what they say is spelled out."""
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    variables |= _connection_variables(spec) | spec.env | spec.secrets()
    if endpoint := endpoint or spec.s3.endpoint:
        variables["AWS_ENDPOINT_URL_S3"] = endpoint
    secret = secrets_among(variables)
    return {name: value for name, value in variables.items() if name not in secret}, secret


def endpoint_in(variables: dict[str, str]) -> str | None:
    return variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")


def is_loopback(endpoint: str | None) -> bool:
    host = urlsplit(endpoint or "").hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def own_credentials(spec: Spec) -> dict[str, str]:
    """The AWS keys that this command uses, wherever it found them, as variables."""
    if not _uses_bucket(spec) or "AWS_ACCESS_KEY_ID" in spec.env:
        return {}
    from trainer.storage.s3.environment import credential_variables

    return credential_variables(spec.s3)


def _connection_variables(spec: Spec) -> dict[str, str]:
    if not _uses_bucket(spec):
        return {}
    from trainer.storage.s3.environment import connection_variables

    return connection_variables(spec.s3)


def _uses_bucket(spec: Spec) -> bool:
    places = (spec.storage, spec.config().initial_weights, spec.streaming.prepared)
    return any(is_url(place or "") for place in places) or '"s3://' in json.dumps(spec.args)
