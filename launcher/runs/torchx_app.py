"""From a spec to a TorchX `AppDef`, and to the draft of a submission that its replicas admit."""

import math
import os
import re
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchx import specs

from components.torchx_node import draft_key
from launcher.runs import submitting
from launcher.schedulers.base import Launch
from launcher.schedulers.torchx import TorchXScheduler
from launcher.spec.model import Spec, load_spec
from trainer.errors import ConfigError


@dataclass(frozen=True)
class Options:
    mounts: Sequence[str] = ()
    named_resource: str | None = None
    python: str | None = None
    max_retries: int | None = None
    dry_run: bool = False
    """Nothing is written, so the app can be shown but not run."""


class _Submitter(TorchXScheduler):
    def __init__(self, spec: Spec) -> None:
        self.sees_workdir = spec.image is None

    def check(self, launch: Launch) -> None:
        """Which of its schedulers TorchX will use is not known here."""


def app_for(path: Path, overrides: Sequence[str], options: Options) -> specs.AppDef:
    spec, workdir, name = load_spec(path, overrides), path.parent.resolve(), uuid.uuid4().hex
    if spec.sweep:
        raise ConfigError(
            f"{path} is a sweep, which only `launcher submit` runs. For one run, set sweep=null."
        )
    app = app_definition(spec, "DRAFT" if options.dry_run else name, options)
    if not options.dry_run:
        draft = submitting.draft(spec, workdir, "torchx", _Submitter(spec), attached=False)
        if draft is None:
            print(submitting.Finished.of(spec, workdir))
            sys.exit(0)
        draft.run.storage.write(draft_key(name), draft.record.encode())
        # local_cwd and slurm hand this process's environment on, and local_docker has `copy_env`.
        os.environ.update(spec.secrets())
    return app


def app_definition(spec: Spec, draft: str, options: Options) -> specs.AppDef:
    nodes, secrets = spec.resources.nodes, spec.secrets()
    # TorchX expands `$`, and its SLURM scheduler splits at commas. The agent sets all of `env` in any case.
    plain = {k: v for k, v in spec.env.items() if k not in secrets and not re.search(r"[$,'\"\n]", v)}
    try:
        mounts = specs.parse_mounts(list(options.mounts))
        resource = specs.resource(h=options.named_resource) if options.named_resource else _resource(spec)
    except (KeyError, ValueError, TypeError) as error:
        raise ConfigError(f"TorchX cannot read --mounts or -h: {error}") from None
    role = specs.Role(
        name="node",
        image=spec.image or specs.MISSING,
        entrypoint=options.python or ("python" if spec.image else sys.executable),
        args=[
            *("-P", "-m", "components.torchx_node", spec.run_url.replace("$", "$$"), draft),
            *("--replica", specs.macros.replica_id),
            *(f"--secret={name}" for name in secrets),
        ],
        env=plain | spec.s3.environment(),
        num_replicas=nodes.max,
        min_replicas=nodes.min,
        max_retries=spec.recovery.max_failures if options.max_retries is None else options.max_retries,
        retry_policy=specs.RetryPolicy.REPLICA,
        resource=resource,
        port_map={"metrics": spec.metrics.port} if spec.metrics.port else {},
        mounts=mounts,
    )
    # It becomes part of Kubernetes names, after TorchX has added a suffix.
    name = re.sub(r"[^a-z0-9]+", "-", spec.name.lower())[:32].strip("-")
    return specs.AppDef(name=name if name[0].isalpha() else f"run-{name}", roles=[role])


def _resource(spec: Spec) -> specs.Resource:
    """To TorchX, -1 is no request."""
    node = spec.resources
    return specs.Resource(
        cpu=math.ceil(node.cpus) if node.cpus else -1,
        gpu=node.gpus_per_node,
        memMB=math.ceil(node.memory / 2**20) if node.memory else -1,
    )
