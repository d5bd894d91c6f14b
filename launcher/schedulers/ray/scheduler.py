"""Starts `components.ray_train`, as a Ray job or as a process with a Ray of its own."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from secrets import token_hex
from typing import Any

from components.ray_train import OUTPUT_VARIABLE, require_ray, secrets
from launcher.schedulers.base import Finding, JobState, Launch, Scheduler
from launcher.schedulers.ray.jobs import ADDRESS_VARIABLES, UnknownJob, jobs_client
from launcher.spec.sections.ray import check_address
from trainer.config.script import ScriptConfig
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.liveness import is_here, is_present, presence_of

WAITING = "Ray is waiting for room for the workers, or starting them"


class RayScheduler(Scheduler):
    def check(self, launch: Launch) -> None:
        resources, shards = launch.spec.resources, launch.spec.shards
        is_fixed = resources.nodes.min == resources.nodes.max
        if shards > 1 and (resources.most_workers % shards or not is_fixed):
            raise ConfigError(
                "Ray Train keeps no worker as a spare. Under train.shards, resources.nodes must be a fixed "
                f"number that gives a multiple of {shards} workers."
            )
        require_ray()
        address = address_of(launch)
        self.sees_workdir = address is None
        if address:
            with jobs_client(address):
                pass

    def doctor(self, launch: Launch | None) -> Iterator[Finding]:
        require_ray()
        if address := address_of(launch):
            with jobs_client(address) as client:
                yield Finding("ok", f"The Ray cluster at {address} answers: Ray {client.get_version()}.")
            if launch and not is_url(launch.spec.storage):
                remedy = "Mount it at that path on every node, or use an s3:// storage."
                yield Finding("warning", f"Every Ray node must see {launch.spec.storage}.", remedy)
        else:
            yield Finding("ok", "Ray is installed. No address is set, so a submit starts one on this box.")
        yield from super().doctor(launch)

    def render(self, launch: Launch) -> str:
        if address := address_of(launch):
            return json.dumps({"address": address, **_request(launch)}, indent=2)
        settings = [f"{name}={shlex.quote(value)}" for name, value in launch.environment().items()]
        return " ".join([*settings, shlex.join(_own_ray_command(launch))])

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        address = address_of(launch)
        if address is None:
            return _start_own_ray(launch)
        request = _request(launch)
        request["runtime_env"]["env_vars"] |= secrets.packed(launch.spec.secrets())
        with jobs_client(address) as client:
            return {"address": address, "job": client.submit_job(**request)}

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        if "job" in handle:
            try:
                with jobs_client(handle["address"]) as client:
                    job = client.get_job_info(handle["job"])
            except UnknownJob:
                return JobState(alive=False, reason=f"the cluster no longer knows job {handle['job']}")
            if job.status != "RUNNING":
                reason = f"job {handle['job']} is {job.status}: {job.message}"
                return JobState(not job.status.is_terminal(), reason, cancelled=job.status == "STOPPED")
        elif not is_present(handle):
            return JobState(
                alive=False, reason="\n".join(["its driver has ended", *_own_output(handle)[-5:]])
            )
        return JobState(alive=True, reason=None if _is_training(submission) else WAITING)

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Ray stops a job without notice to its workers, so those that train first get time to save."""
        deadline = time.monotonic() + _is_training(submission) * submission.config.recovery.grace_period
        while self.status(submission, handle).alive:
            if time.monotonic() >= deadline:
                return _stop(handle)
            time.sleep(0.5)
        return None

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        """A script's driver follows the request in the run's folder. Ray Train chooses its own size."""
        if not isinstance(submission.config, ScriptConfig):
            super().scale(submission, handle, nodes)

    def logs(self, submission: Submission, handle: dict[str, Any]) -> Iterable[str]:
        if "job" not in handle:
            return _own_output(handle)
        with contextlib.suppress(UnknownJob), jobs_client(handle["address"]) as client:
            return str(client.get_job_logs(handle["job"])).splitlines()
        return ()


def address_of(launch: Launch | None) -> str | None:
    if launch and launch.spec.ray.address:
        return launch.spec.ray.address
    for name in ADDRESS_VARIABLES:
        if address := os.environ.get(name):
            try:
                return check_address(address)
            except ValueError as error:
                raise ConfigError(f"{name} {error}. Or set ray.address, which outranks it.") from None
    return None


def _is_training(submission: Submission) -> bool:
    progress = submission.progress()
    return progress is not None and progress.activity != "preempted"


def _driver_arguments(launch: Launch) -> list[str]:
    return ["-m", "components.ray_train", launch.spec.run_url, str(launch.number)]


def _request(launch: Launch) -> dict[str, Any]:
    spec = launch.spec
    return {
        "entrypoint": shlex.join([spec.ray.python, "-P", *_driver_arguments(launch)]),
        "runtime_env": spec.ray.runtime_env | {"env_vars": launch.environment()},
        "metadata": {"run": spec.run_url, "submission": str(launch.number)},
    }


def _own_ray_command(launch: Launch) -> list[str]:
    return [*PYTHON, *_driver_arguments(launch), "--own-ray"]


def _start_own_ray(launch: Launch) -> dict[str, Any]:
    defaults = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    # A token that nobody else has, since Ray's ports would let anyone run code as this user.
    own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex(32)} | launch.environment()
    with tempfile.NamedTemporaryFile(prefix="launcher-ray-", suffix=".log", delete=False) as output:
        driver = subprocess.Popen(
            _own_ray_command(launch),
            env=defaults | dict(os.environ) | own | launch.spec.secrets() | {OUTPUT_VARIABLE: output.name},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    return presence_of(driver.pid) | {"output": output.name}


def _own_output(handle: dict[str, Any]) -> list[str]:
    try:
        return Path(handle["output"]).read_text(errors="replace").splitlines() if is_here(handle) else []
    except OSError:
        return []


def _stop(handle: dict[str, Any]) -> None:
    if "job" in handle:
        with jobs_client(handle["address"]) as client:
            client.stop_job(handle["job"])
    elif is_here(handle):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(handle["pid"], signal.SIGTERM)
