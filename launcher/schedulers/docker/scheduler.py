"""Creates the containers and asks after them."""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from components.lifecycle import exit_codes
from launcher.gpus import is_mig_slice, visible_gpus
from launcher.schedulers import containers
from launcher.schedulers.base import Finding, JobState, Launch, Scheduler
from launcher.schedulers.docker.requests import NODE_LABEL, container_requests, mounts
from launcher.schedulers.local.scheduler import LocalScheduler
from trainer.config.values import is_url
from trainer.errors import ConfigError, FatalError
from trainer.run.folder import Submission
from trainer.storage.parallel import parallel_map

if TYPE_CHECKING:
    from launcher.schedulers.docker.engine import Container, Engine


_AT_WORK = ("running", "paused")


class DockerScheduler(Scheduler):
    @cached_property
    def _engine(self) -> "Engine":
        from launcher.schedulers.docker.engine import Engine  # A dry run does without the client.

        return Engine()

    def local_gpus(self) -> list[str] | None:
        gpus = visible_gpus()
        return None if gpus and not self._engine.is_local else self.share_of(gpus)

    def check(self, launch: Launch) -> None:
        self._check_machine(launch)
        self.sees_workdir = launch.spec.docker.mount_spec_folder
        image, policy = containers.image_of(launch.spec), launch.spec.docker.pull_policy
        if policy != "Always" and self._engine.has_image(image):
            return
        if policy == "Never":
            raise ConfigError(f"The image {image} is not here, and docker.pull_policy is Never.")
        self.tell_user(f"Pulling {image}")
        try:
            self._engine.pull(image)
        except ConfigError as error:
            raise ConfigError(f"The image {image} cannot be pulled. {error}") from error

    def doctor(self, launch: Launch | None) -> Iterator[Finding]:
        yield Finding("ok", f"Docker {self._engine.info()['ServerVersion']} answers.")
        if launch is None:
            return
        spec, image = launch.spec, containers.image_of(launch.spec)
        if self._engine.has_image(image):
            yield Finding("ok", f"The image {image} is here.")
        else:
            text, remedy = f"The image {image} is not here yet.", "Build it, or try `docker pull`."
            yield Finding("problem" if spec.docker.pull_policy == "Never" else "warning", text, remedy)
        if spec.resources.gpus_per_node and "nvidia" not in self._engine.info()["Runtimes"]:
            remedy = "If `docker run --gpus 1` fails, install the NVIDIA Container Toolkit."
            yield Finding("warning", "The engine lists no NVIDIA runtime.", remedy)
        if spec.resources.gpus_per_node and spec.resources.nodes.max > 1:
            text = "NCCL takes each container for a machine of its own, and connects them over TCP."
            yield Finding("warning", text, "For speed, give all the GPUs to one node.")
        if "AWS_SESSION_TOKEN" in _secrets(launch):
            remedy = "Use lasting keys, or submit again when they have expired."
            yield Finding("warning", "Your AWS keys are temporary, and containers cannot renew them.", remedy)
        self._check_machine(launch)
        yield Finding("ok", "The mounts and the GPUs that the spec asks for are here.")

    def render(self, launch: Launch) -> str:
        return json.dumps(self._requests(launch), indent=2)

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        engine, job = self._engine, containers.job_name(launch)
        secrets = [f"{name}={value}" for name, value in _secrets(launch).items()]
        for earlier in engine.find(containers.URL_LABEL, launch.spec.run_url):
            if not earlier["State"]["Running"]:
                engine.remove(earlier["Id"])
        created = []
        try:
            for name, body in self._requests(launch).items():
                created.append(engine.create(name, body | {"Env": body["Env"] + secrets}))
            for container in created:
                engine.start(container)
        except BaseException:
            for container in created:
                with contextlib.suppress(FatalError):
                    engine.remove(container)
            raise
        return {"job": job, "engine": engine.info()["ID"], "machine": engine.info()["Name"]}

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        """It also clears away the containers of a run that has ended, since no other process is left to."""
        nodes = self._nodes(handle)
        stopped = {index: one for index, one in nodes.items() if one["State"]["Status"] not in _AT_WORK}
        if len(stopped) == len(nodes) and submission.outcome():
            for container in nodes.values():
                self._engine.remove(container["Id"])
            return JobState(alive=False)
        if not nodes:
            return JobState(False, "Its containers were removed.")
        wanted = (stopped and submission.requests().nodes) or len(nodes)
        causes = [f"node{index}: {self._cause(one)}" for index, one in stopped.items() if index < wanted]
        # Docker counts a container that it is about to restart as running.
        return JobState(any(one["State"]["Running"] for one in nodes.values()), "; ".join(causes) or None)

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        nodes = list(self._nodes(handle).values())
        self._stop(nodes)
        for container in nodes:
            self._engine.remove(container["Id"])

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        """All containers exist from the start, so that no secret is needed to bring one back."""
        existing, idle = self._nodes(handle), {one.node for one in submission.bad_nodes()}
        healthy = [one for one in range(submission.config.resources.nodes.max) if f"node{one}" not in idle]
        if removed := [f"node{index}" for index in healthy[:nodes] if index not in existing]:
            raise ConfigError(
                f"The container of {removed[0]} was removed. Cancel the run and submit it again."
            )
        for index in healthy[:nodes]:
            self._engine.start(existing[index]["Id"])
        self._stop([existing[index] for index in healthy[nodes:] if index in existing])

    def logs(self, submission: Submission, handle: dict[str, Any]) -> Iterator[str]:
        with contextlib.suppress(FatalError):  # The engine may be gone, and the run's own logs still count.
            for index, container in self._nodes(handle).items():
                yield from (f"[node{index}] {line}" for line in self._engine.log(container["Id"], 200))

    def _requests(self, launch: Launch) -> dict[str, dict[str, Any]]:
        """A card's index holds on any engine's machine. A MIG slice has only a name, which holds here."""
        gpus = visible_gpus() if launch.spec.resources.gpus_per_node else []
        by_name = any(map(is_mig_slice, gpus)) and self._engine.is_local
        each = launch.spec.resources.gpus_per_node * launch.spec.resources.nodes.max
        return container_requests(launch, gpus if by_name else (), first_gpu=self.sweep_slot[0] * each)

    def _check_machine(self, launch: Launch) -> None:
        spec = launch.spec
        if not self._engine.is_local:
            if not is_url(spec.storage):
                raise ConfigError(
                    f"The Docker engine is on another machine, which cannot reach the folder {spec.storage}. "
                    "Use s3://bucket/prefix."
                )
            return
        this_box = LocalScheduler()
        this_box.sweep_slot = self.sweep_slot
        this_box.check(launch)
        for source in (mount["Source"] for mount in mounts(launch)):
            if source not in spec.folders() and not os.path.exists(source):  # noqa: PTH110 (Path's may raise)
                raise ConfigError(f"docker.mounts: {source} does not exist.")
        if "name=rootless" in (self._engine.info().get("SecurityOptions") or ()) and not spec.docker.user:
            raise ConfigError(
                "This engine is rootless, where only a container's root is you. Set docker.user: root."
            )

    def _nodes(self, handle: dict[str, Any]) -> dict[int, "Container"]:
        found = self._engine.find(containers.JOB_LABEL, handle["job"])
        # Containers that are missing from the wrong engine must not pass for ended.
        if not found and (info := self._engine.info())["ID"] != handle["engine"]:
            raise FatalError(f"The run is on the engine of {handle['machine']}, and this is {info['Name']}.")
        return dict(sorted((int(one["Config"]["Labels"][NODE_LABEL]), one) for one in found))

    def _stop(self, nodes: list["Container"]) -> None:
        """All at once, so that they save together."""
        parallel_map(self._engine.stop, nodes, threads=len(nodes))

    def _cause(self, container: "Container") -> str:
        state = container["State"]
        if state["ExitCode"] in (exit_codes.OVER, exit_codes.LEFT):
            return "stopped"
        if state["OOMKilled"]:
            return "OOMKilled: it ran out of memory. Raise resources.memory."
        last_words = state["Error"] or "".join(self._engine.log(container["Id"], 1))
        return f"exited with code {state['ExitCode']}{f': {last_words}' if last_words else ''}"


def _secrets(launch: Launch) -> dict[str, str]:
    keys = containers.own_credentials(launch.spec) if launch.spec.docker.copy_credentials else {}
    return keys | containers.node_variables(launch.spec)[1]
