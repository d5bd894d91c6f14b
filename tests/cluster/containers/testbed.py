"""A Kubernetes cluster and a Docker engine that have the project's image, and a namespace to submit to."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.testing.site import Site
from tests.support.runs import wait_until

HERE = Path(__file__).parent
K8S = HERE.parents[2] / "k8s"
SUBMITTER = "elastic-launcher-submitter"


def output_of(command, **options) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@dataclass(frozen=True)
class Testbed:
    image: str
    context: str
    prefix: Sequence[str] = ()
    """Runs a command on the cluster's network. Empty for a cluster of the user's."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def kubectl(self, *arguments, **options) -> str:
        """As an administrator."""
        return self._run("kubectl", "--context", self.context, *arguments, **options)

    def docker(self, *arguments) -> str:
        return self._run("docker", *arguments)

    def _run(self, *command, **options) -> str:
        return output_of(command, env=os.environ | self.environment, timeout=300, **options)


@contextlib.contextmanager
def own_testbed(kept_in: str | None) -> Iterator[Testbed]:
    """With `kept_in`, it stays up in that folder, and the next use rebuilds only what has changed."""
    state = Path(kept_in or tempfile.mkdtemp(prefix="testbed-", dir="/tmp")).resolve()
    store_image = re.search(r"image: (\S+)", (K8S / "dev-store" / "minio.yaml").read_text())[1]
    try:
        output_of([HERE / "up.sh", state])
        output_of([HERE / "images.sh", state, sys.executable, store_image])
        exported = output_of(["bash", "-c", '. "$0" && env -0', state / "env"]).split("\0")
        environment = dict(entry.split("=", 1) for entry in exported if entry)
        yield Testbed(
            image="localhost/elastic-launcher:test",
            context="test",
            prefix=[str(state / "run" / "bin" / "in-cluster")],
            environment={
                name: environment[name] for name in ("PATH", "KUBECONFIG", "DOCKER_HOST", "DOCKER_CONFIG")
            }
            | {"no_proxy": "*", "NO_PROXY": "*"},
        )
    finally:
        if not kept_in:
            output_of([HERE / "down.sh", state])
            shutil.rmtree(state)


class Namespace:
    """Set up as docs/kubernetes.md says, with the `restricted` Pod Security level enforced."""

    def __init__(self, testbed: Testbed, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.testbed, self.name = testbed, f"launcher-test-{secrets.token_hex(3)}"
        keys = {"AWS_ACCESS_KEY_ID": "test-access-key", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        self.kubectl("create", "namespace", self.name)
        cleanup.callback(self.kubectl, "delete", "namespace", self.name, "--wait=false")
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")
        literals = [f"--from-literal={name}={value}" for name, value in keys.items()]
        self.kubectl("create", "secret", "generic", "dev-store", *literals)
        self.kubectl("apply", "-k", K8S / "dev-store")
        self.kubectl("rollout", "status", "deployment/dev-store", "--timeout=280s")
        self.environment = {
            **testbed.environment,
            **keys,
            "KUBECONFIG": str(self._write_kubeconfig(folder / "kubeconfig")),
            "AWS_ENDPOINT_URL": self._reach_store(folder / "port-forward.log", cleanup),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        """That of a user who holds nothing but the shipped Role."""

    def kubectl(self, *arguments, **options) -> str:
        return self.testbed.kubectl("--namespace", self.name, *arguments, **options)

    def site(self, folder: Path, **settings) -> Site:
        """With a storage of its own in the namespace's store."""
        settings |= {
            "image": self.testbed.image,
            "storage": f"s3://runs/{secrets.token_hex(4)}",
            "kubernetes": {"secrets": ["dev-store"], "s3_endpoint": "http://dev-store:9000"},
        }
        return Site("kubernetes", folder, self.testbed.prefix, self.environment, settings)

    def running_pod(self, index: int) -> str:
        pods = self.of_runs("pods", f"batch.kubernetes.io/job-completion-index={index}")
        (name,) = (pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running")
        return name

    def of_runs(self, kinds: str, *selectors: str) -> list[dict]:
        selector = ",".join(["app.kubernetes.io/managed-by=elastic-launcher", *selectors])
        return json.loads(self.kubectl("get", kinds, "--selector", selector, "-o", "json"))["items"]

    def leftovers(self) -> list[str]:
        found = self.of_runs("jobs,pods,secrets,networkpolicies")
        return [f"{one['kind']}/{one['metadata']['name']}" for one in found]

    def _write_kubeconfig(self, path: Path) -> Path:
        config = json.loads(self.testbed.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
        token = self.kubectl("create", "token", SUBMITTER, "--duration=4h").strip()
        config["users"] = [{"name": SUBMITTER, "user": {"token": token}}]
        config["contexts"][0]["context"] |= {"user": SUBMITTER, "namespace": self.name}
        path.write_text(json.dumps(config))
        return path

    def _reach_store(self, log: Path, cleanup: contextlib.ExitStack) -> str:
        if self.testbed.prefix:
            pods = ("pods", "--selector", "app.kubernetes.io/name=dev-store")
            return f"http://{self.kubectl('get', *pods, '-o', 'jsonpath={.items[0].status.podIP}')}:9000"
        where = ["--context", self.testbed.context, "--namespace", self.name]
        with log.open("w") as output:
            command = ["kubectl", *where, "port-forward", "service/dev-store", ":9000"]
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command, stdout=output)).terminate)
        return f"http://{wait_until(lambda: re.search(r'127.0.0.1:[0-9]+', log.read_text()), 'a port')[0]}"
