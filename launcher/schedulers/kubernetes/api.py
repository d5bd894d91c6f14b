"""One namespace of a cluster, through the official client. Objects go in and come out as plain data."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import yaml

from launcher.schedulers.kubernetes.manifests import Manifest
from trainer.errors import ConfigError, FatalError

try:
    import urllib3
    from kubernetes import client, config
except ModuleNotFoundError as error:
    raise ConfigError(
        "The kubernetes scheduler needs the `kubernetes` extra. In a checkout: pip install '.[kubernetes]'"
    ) from error

GROUPS = {"jobs": "batch", "networkpolicies": "networking.k8s.io"}
"""Of the resources outside the core group."""

_TIMEOUT_SECONDS = (5, 30)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Refused(ConfigError):
    """The API server understood a request and said no."""

    def __init__(self, status: int, message: str) -> None:
        remedies = {
            401: " Log in to the cluster again.",
            403: " `launcher doctor --scheduler kubernetes` lists the rights that are needed.",
        }
        about_rights = status == 401 or " cannot " in message
        super().__init__(f"Kubernetes refused: {message}.{remedies.get(status, '') if about_rights else ''}")
        self.status = status


class Api:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        settings = client.Configuration()
        try:
            self.context, default_namespace = _log_in(settings, context)
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            # A YAML error would quote the file, which holds credentials.
            cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error).rstrip(".")
            raise ConfigError(
                f"The kubeconfig cannot be used: {cause}. Point KUBECONFIG at one, and see that "
                "`kubectl config get-contexts` lists the context."
            ) from None
        # A POST or a PATCH is repeated only if it was never sent.
        settings.retries = urllib3.Retry(
            total=3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
        )
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)  # It warns of every retry.
        self.namespace: str = namespace or default_namespace
        self.server: str = settings.host
        self._client = client.ApiClient(settings)

    def create(self, resource: str, body: Manifest, *, dry_run: bool = False) -> Manifest:
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._json("POST", self._path(resource), body, **query)

    def get(self, resource: str, name: str) -> Manifest | None:
        return self._if_present("GET", self._path(resource, name))

    def find(self, resource: str, **selectors: str) -> list[Manifest]:
        return list(self._json("GET", self._path(resource), None, **selectors)["items"])

    def patch(self, resource: str, name: str, changes: Manifest) -> None:
        self._json("PATCH", self._path(resource, name), changes)

    def delete(self, resource: str, name: str) -> None:
        """The object stays in sight until its pods have ended, and takes what it owns with it."""
        self._if_present("DELETE", self._path(resource, name), {"propagationPolicy": "Foreground"})

    def log(self, pod: str, container: str) -> str:
        path = self._path("pods", pod, "log")
        return self._call("GET", path, container=container, tailLines="200").decode(errors="replace")

    def version(self) -> str:
        return str(self._json("GET", "/version")["gitVersion"])

    def machines(self) -> list[Manifest]:
        """Needs a right beyond the namespace."""
        return list(self._json("GET", "/api/v1/nodes")["items"])

    def may(self, verb: str, resource: str) -> bool:
        main, _, part = resource.partition("/")
        asked = {"verb": verb, "group": GROUPS.get(main, ""), "resource": main, "subresource": part}
        review = {"spec": {"resourceAttributes": asked | {"namespace": self.namespace}}}
        answer = self._json("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    def _path(self, resource: str, *rest: str) -> str:
        root = f"/apis/{GROUPS[resource]}/v1" if resource in GROUPS else "/api/v1"
        return "/".join([root, "namespaces", self.namespace, resource, *rest])

    def _if_present(self, method: str, path: str, body: Manifest | None = None) -> Manifest | None:
        try:
            return self._json(method, path, body)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def _json(self, method: str, path: str, body: Manifest | None = None, **query: str) -> Manifest:
        try:
            return dict(json.loads(self._call(method, path, body, **query)))
        except ValueError as error:
            raise FatalError(f"{self.server} does not answer like a Kubernetes API server.") from error

    def _call(self, method: str, path: str, body: Manifest | None = None, **query: str) -> bytes:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=_TIMEOUT_SECONDS,
            )
            return bytes(response.data)
        except client.ApiException as error:
            if 400 <= error.status < 500 and error.status != 429:
                raise Refused(error.status, _message(error)) from None
            cause = _message(error)
        except urllib3.exceptions.HTTPError as error:
            cause = str(getattr(error, "reason", None) or error)
        raise FatalError(f"The Kubernetes API at {self.server} cannot be reached: {cause}")


def has_context(name: str) -> bool:
    try:
        merged = config.kube_config.KubeConfigMerger(_kubeconfig()).config
        return merged is not None and merged["contexts"].get_with_name(name, safe=True) is not None
    except (config.ConfigException, OSError, yaml.YAMLError):
        return False


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _log_in(settings: Any, context: str | None) -> tuple[str | None, str]:
    """Fills in the settings. Returns the context's name and its namespace."""
    has_file = any(Path(path).expanduser().is_file() for path in _kubeconfig().split(os.pathsep))
    if not has_file and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(settings)
        return None, _OWN_NAMESPACE.read_text().strip()
    if not has_file:
        raise FileNotFoundError(f"{_kubeconfig()} does not exist")
    # The public functions cannot tell a context's namespace unless some context is the current one.
    files = config.kube_config.KubeConfigMerger(_kubeconfig())
    # Of several files, kubectl obeys the first that names a current context, and the client the last.
    current = (one.get("current-context") for one in files.config_files.values())
    context = context or next(filter(None, current), None)
    loader = config.kube_config.KubeConfigLoader(files.config or {}, context, config_base_path=None)
    loader.load_and_set(settings)
    chosen = loader.current_context
    return chosen["name"], chosen["context"].get("namespace") or "default"


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"]).rstrip(".")
    except (ValueError, KeyError, TypeError):
        return f"{error.status} {error.reason}"
