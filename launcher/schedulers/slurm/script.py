"""Renders the batch script. It is the same for every job of a submission."""

import hashlib
import math
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from launcher.schedulers.base import Launch
from launcher.spec.sections.slurm import time_in_seconds
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.process.shadowing import PYTHON

_GPU_DIRECTIVES = {"gres", "gpus-per-node"}


def render_script(launch: Launch) -> str:
    spec = launch.spec
    allocation = [*PYTHON, "-m", "launcher.schedulers.slurm.allocation", spec.run_url, str(launch.number)]
    step = ["--output", f"{_pattern(log_stem(launch))}-%N.log", *_node_command(launch)]
    lines = [
        "#!/bin/bash",
        *(_directive(name, value) for name, value in directives(launch).items() if value is not False),
        "",
        "set -e",
        "trap '' USR1  # The warning of the time limit must not end the script.",
        *_container_setup(launch),
        *spec.slurm.setup,
        *(f"export {name}={shlex.quote(value)}" for name, value in launch.environment().items()),
        "",
        "# Queues this script again as its own successor, and runs one srun per node with what follows.",
        f'exec {shlex.join(allocation)} "$0" \\',
        f"    {shlex.join(step)}",
    ]
    return "\n".join(lines) + "\n"


def directives(launch: Launch) -> dict[str, Any]:
    slurm, resources = launch.spec.slurm, launch.spec.resources
    own_gpus = resources.gpus_per_node and not _GPU_DIRECTIVES & slurm.directives.keys()
    found = {
        "job-name": job_name(launch),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "constraint": slurm.constraint,
        # One task per node is the default. Saying so makes SLURM 22.05 grant only the fewest nodes.
        "nodes": str(resources.nodes),
        "cpus-per-task": math.ceil(resources.cpus or resources.workers_per_node),
        "mem": resources.memory and f"{math.ceil(resources.memory / 2**20)}M",
        "gres": own_gpus and ":".join(filter(None, ["gpu", slurm.gpu_type, str(resources.gpus_per_node)])),
        "output": f"{_pattern(log_stem(launch))}.log",
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_seconds(launch)}",
        "no-kill": True,
        "requeue": True,
        "export": "ALL",
    }
    return {name: value for name, value in found.items() if value} | slurm.directives


def job_name(launch: Launch) -> str:
    """Shared by the submission's jobs and by no others, which is how they find each other."""
    digest = hashlib.sha256(f"{launch.spec.run_url} {launch.number}".encode()).hexdigest()
    return f"{launch.spec.name}-{digest[:8]}"


def log_stem(launch: Launch) -> Path:
    spec = launch.spec
    usual = "slurm-logs" if is_url(spec.run_url) else f"{spec.run_url}/slurm"
    return launch.workdir / Path(spec.slurm.log_dir or usual).expanduser() / job_name(launch)


def _warning_seconds(launch: Launch) -> int:
    limit = time_in_seconds(launch.spec.slurm.time or "0") or math.inf
    return max(1, int(min(launch.spec.recovery.grace_period, limit / 4, 65535)))


def _container_setup(launch: Launch) -> list[str]:
    if launch.spec.slurm.container == "apptainer":
        return ["export APPTAINER_UNSQUASH=1  # SLURM's signals would end the process that mounts the image."]
    if launch.spec.slurm.container == "pyxis" and launch.spec.resources.gpus_per_node:
        return ["export NVIDIA_VISIBLE_DEVICES=all  # Without it, Enroot mounts neither GPUs nor driver."]
    return []


def _node_command(launch: Launch) -> list[str]:
    """Further options of srun, and its command."""
    spec = launch.spec
    if spec.slurm.container is None:
        return [sys.executable, *launch.agent_arguments()]
    if not spec.image:
        raise ConfigError(f"slurm.container is {spec.slurm.container}, so the spec needs an `image`.")
    is_file = spec.image.startswith(("/", ".", "~")) or spec.image.endswith((".sif", ".sqsh"))
    image = str(launch.workdir / Path(spec.image).expanduser()) if is_file else spec.image
    runtime = _apptainer if spec.slurm.container == "apptainer" else _pyxis
    return [*runtime(launch, image), "python", *launch.agent_arguments()]


def _apptainer(launch: Launch, image: str) -> list[str]:
    gpus = ["--nv"] if launch.spec.resources.gpus_per_node else []
    # It mounts the home folder, whose ~/.local would mix its packages with the image's.
    options = [*gpus, "--env", "PYTHONNOUSERSITE=1", "--bind", _mounts(launch)]
    if image.startswith("/"):
        # With its cache off, Apptainer takes a file that it has unpacked for a download, and deletes it.
        return ["apptainer", "exec", *options, "--disable-cache=false", image]
    return ["apptainer", "exec", *options, image if "://" in image else f"docker://{image}"]


def _pyxis(launch: Launch, image: str) -> list[str]:
    mounts = _mounts(launch)
    # Pyxis writes each mount into a shell script, between double quotes.
    if unsafe := re.search(r'[$`"\\]', mounts):
        raise ConfigError(f"Pyxis cannot mount {mounts}, since it would read the {unsafe[0]} as shell code.")
    image = image.removeprefix("docker://")
    if "#" not in image and "://" not in image:
        image = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image)
    # Unless the site says otherwise, the container is read-only, and so are the caches in its home folder.
    return [f"--container-image={image}", f"--container-mounts={mounts}", "--container-writable"]


def _mounts(launch: Launch) -> str:
    spec = launch.spec
    own = [str(launch.workdir), *spec.folders()]
    for path in own:
        if "," in path or ":" in path:
            raise ConfigError(f"{path} cannot be mounted in a container, since it holds ',' or ':'.")
    return ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in (*own, *spec.slurm.mounts))


def _pattern(path: Path) -> str:
    """The file name pattern that stands for just that path."""
    if "\\" in str(path) or not str(path).isprintable():
        raise ConfigError(
            f"SLURM cannot write its output to {str(path)!r}. Set slurm.log_dir to a plainer path."
        )
    return str(path).replace("%", "%%")


def _directive(name: str, value: Any) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}={text}"
