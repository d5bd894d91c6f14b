"""A `script` on Ray. Ray Train runs only functions, so here each node is our agent, inside a Ray task."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError, TaskCancelledError

from components.lifecycle import exit_codes
from components.lifecycle.restarts import Restarts
from components.ray_train import secrets
from components.ray_train.interface import use_rays_interface
from trainer.process.shadowing import PYTHON
from trainer.run.admission import conclude
from trainer.run.folder import Submission
from trainer.run.records import Failure, Outcome
from trainer.storage import StorageError

TICK_SECONDS = 1.0


def run_script(submission: Submission, per_worker: Mapping[str, float]) -> Outcome:
    """Keeps one task per wanted node running or queued. Ray places them, and its autoscaler sees the rest."""
    config = submission.config
    options = task_options(per_worker, config.resources.workers_per_node)
    threads = max(1, int(per_worker["CPU"]))
    agent = ray.remote(_run_agent).options(**options)
    tasks: dict[int, Any] = {}
    restarts = [Restarts(config.recovery.max_failures) for _ in range(config.resources.nodes.max)]
    wanted, failure = config.resources.nodes.max, None
    over = False
    while tasks or not over:
        with contextlib.suppress(StorageError):
            wanted = submission.requests().nodes or wanted
        for index in range(config.resources.nodes.max):
            if index in tasks and (over or index >= wanted):
                ray.cancel(tasks[index])
            elif index not in tasks and not over and index < wanted and restarts[index].due:
                tasks[index] = agent.remote(submission.run.url, submission.number, f"node{index}", threads)
        time.sleep(TICK_SECONDS)
        ended, _ = ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=0) if tasks else ([], [])
        for index in [index for index, task in tasks.items() if task in ended]:
            code, seconds, words = _ending(tasks.pop(index))
            restarts[index].started(seconds_ago=seconds)  # Time in Ray's queue forgives no crash.
            restarts[index].exited(code)
            if code == exit_codes.FAILED or exit_codes.has_crashed(code):
                failure = Failure(kind="lost", message=words)
            over |= code in (exit_codes.OVER, exit_codes.FAILED) or restarts[index].exhausted
    return conclude(submission, failure)


def task_options(per_worker: Mapping[str, float], workers: int) -> dict[str, Any]:
    totals = {name: amount * workers for name, amount in per_worker.items()}
    totals = {name: total if total < 1 else int(total) for name, total in totals.items()}
    return {
        "num_cpus": totals.pop("CPU"),
        "num_gpus": totals.pop("GPU", 0),
        "memory": totals.pop("memory", None),
        "resources": totals,
        "max_retries": 0,
        "scheduling_strategy": "SPREAD",
    }


def _ending(task: Any) -> tuple[int, float, str]:
    """The agent's exit code, how long it ran, and words for it. A lost machine counts as a node that left."""
    try:
        code, seconds = ray.get(task)
    except TaskCancelledError:
        code, seconds = exit_codes.LEFT, 0.0
    except (RayTaskError, RuntimeEnvSetupError) as error:
        return 1, 0.0, f"Ray cannot start a node: {error}"
    except RayError:
        code, seconds = exit_codes.LEFT, 0.0
    return code, seconds, f"A node's agent exited with code {code}."


def _run_agent(run_url: str, number: int, name: str, threads: int) -> tuple[int, float]:
    started = time.monotonic()
    secrets.unpack_into_environment()
    use_rays_interface()
    # A Ray that a script has started with `&` ignores SIGINT, and `ray.cancel` would then do nothing.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    agent = subprocess.Popen(
        [*PYTHON, "-m", "components.agent", run_url, str(number), "--name", name, "--lifeline"],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},  # Ray sets it to the whole node's share.
        stdin=subprocess.PIPE,
        process_group=0,
    )
    while agent.poll() is None:
        try:
            time.sleep(0.1)
        except KeyboardInterrupt:  # What `ray.cancel` raises in a running task.
            agent.terminate()
    return agent.returncode, time.monotonic() - started
