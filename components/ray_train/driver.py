"""Turns a submission into a `TorchTrainer`, and sees it through to an outcome."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, UserCallback
from ray.train.torch import TorchTrainer

from components.ray_train import secrets
from components.ray_train.restarts import FailureBudget, SavingTorchConfig
from components.ray_train.worker import train_worker
from components.worker.environment import WORKER_DEFAULTS
from trainer.config import model
from trainer.config.reading.reader import config_from, read_config
from trainer.distributed.nccl_settings import WATCHDOG_OFF
from trainer.errors import ConfigError
from trainer.run.admission import AUTO_ON_A_CLUSTER, conclude
from trainer.run.folder import RunFolder, Submission
from trainer.run.liveness import present
from trainer.run.records import Failure, Outcome
from trainer.standalone.admission import admit_standalone
from trainer.storage import open_storage


def train(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    resources: Mapping[str, float] | None = None,
    resize_every: float = 60.0,
    callbacks: Sequence[UserCallback] = (),
) -> Outcome:
    """Trains or resumes a spec, given as a file or as its keys, on the Ray that this process is part of.

    `resources` are custom Ray resources of each worker, and `resize_every` is how many seconds pass between
    looks for more room. `callbacks` get the metrics in `after_report`.
    """
    if isinstance(spec, Mapping):
        config, workdir = config_from(spec), Path.cwd()
    else:
        config, workdir = read_config(Path(spec)), Path(spec).parent.resolve()
    if config.resources.gpus == "auto":
        print(AUTO_ON_A_CLUSTER, file=sys.stderr)
    run = RunFolder(open_storage(config.run_url, config.s3))
    with contextlib.chdir(workdir):
        admitted = admit_standalone(run, config, config.resources.most_workers)
    if "refusal" in admitted:
        raise ConfigError(admitted["refusal"])
    submission = run.submission(admitted["number"])
    assert submission
    environment = secrets.packed(config.secrets() | config.s3.environment())
    with present(submission):
        return fit(submission, resources or {}, resize_every, callbacks, environment)


def fit(
    submission: Submission,
    resources: Mapping[str, float],
    resize_every: float,
    callbacks: Sequence[UserCallback] = (),
    environment: Mapping[str, str] | None = None,
) -> Outcome:
    if outcome := submission.outcome():
        return outcome
    config, where = submission.config, (submission.run.url, submission.number)
    # Some are read when a library is imported. The worker sets all again, without Ray's expansion of `$`.
    variables = WORKER_DEFAULTS | {name: value for name, value in config.env.items() if "$" not in value}
    variables |= {**(environment or {}), "RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}
    if config.resources.gpus_per_node:
        variables |= WATCHDOG_OFF  # Ray Train makes the process group before any code of ours runs.
    if config.resources.nodes.min < config.resources.nodes.max:
        # Just after a loss, Ray Train still counts the dead node, and waits this long for room on it.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "15")
    failure = None
    # Ray Train insists on a folder, and puts only its own bookkeeping there.
    with tempfile.TemporaryDirectory(prefix="ray-train-", ignore_cleanup_errors=True) as bookkeeping:
        trainer = TorchTrainer(
            functools.partial(train_worker, *where),
            torch_config=SavingTorchConfig(
                timeout_s=int(config.recovery.collective_timeout), grace_period=config.recovery.grace_period
            ),
            scaling_config=scaling(config, resources, resize_every),
            run_config=RunConfig(
                name=config.name,
                storage_path=bookkeeping,
                failure_config=FailureConfig(max_failures=-1),  # FailureBudget decides.
                callbacks=[FailureBudget(*where, environment or {}), *callbacks],
                worker_runtime_env={"env_vars": variables},
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            failure = Failure(kind="lost", message=f"Ray Train gave up: {error}")
    return conclude(submission, failure)


def scaling(config: model.RunConfig, resources: Mapping[str, float], resize_every: float) -> ScalingConfig:
    """Ray places workers, not nodes, so the range of nodes becomes one of workers."""
    fewest, most = (
        config.resources.nodes.min * config.resources.workers_per_node,
        config.resources.most_workers,
    )
    return ScalingConfig(
        num_workers=most if fewest == most else (fewest, most),
        use_gpu=bool(config.resources.gpus_per_node),
        resources_per_worker=worker_resources(config) | dict(resources),
        elastic_resize_monitor_interval_s=resize_every,
    )


def worker_resources(config: model.RunConfig) -> dict[str, float]:
    node, workers = config.resources, config.resources.workers_per_node
    cpus = (node.cpus or workers) / workers
    shares = {
        "CPU": cpus if cpus < 1 else int(cpus),  # Ray has no fractions above 1.
        "GPU": min(node.gpus_per_node, 1),
        "memory": (node.memory or 0) // workers,
    }
    return {name: amount for name, amount in shares.items() if amount}
