"""For `launcher doctor`: whether this machine's driver, GPUs and build of torch fit, and its network."""

import json
import re
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from launcher.gpus import nvidia_smi
from launcher.schedulers.base import Finding
from trainer.distributed import nccl_settings
from trainer.process.shadowing import PYTHON

OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By CUDA's major version."""
_PATIENCE_SECONDS = 300
_CUDA_12 = "install a CUDA 12 build of torch (see docs/gpus.md)"


def check_gpus(level: Literal["warning", "problem"]) -> Iterator[Finding]:
    """In a process of its own, since a broken driver can crash or hang it."""
    command = [*PYTHON, "-m", "trainer.devices.check"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        yield Finding(level, f"A small kernel did not finish in {_PATIENCE_SECONDS} s.", "Check nvidia-smi.")
    except subprocess.CalledProcessError as error:
        last_words = error.stderr.strip().rpartition("\n")[2]
        yield Finding(level, f"Trying the GPUs ended with code {error.returncode}. {last_words}")
    else:
        driver = nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]
        yield from judge(json.loads(done.stdout.splitlines()[-1]), driver, level)


def judge(facts: Mapping[str, Any], driver: str, level: Literal["warning", "problem"]) -> Iterator[Finding]:
    """The kernel decides, since a compatibility package or PTX can bridge a mismatch. Versions explain."""
    cuda = facts["cuda"] or ""
    if facts["error"]:
        needed, release = OLDEST_DRIVERS.get(cuda.partition(".")[0], 0), driver.partition(".")[0]
        if release.isdecimal() and int(release) < needed:
            text = f"This torch has CUDA {cuda}, which needs driver {needed}, and the driver is {driver}."
            otherwise = f", or {_CUDA_12}" if needed > OLDEST_DRIVERS["12"] else ""
            yield Finding(level, text, f"Upgrade the driver{otherwise}.")
        else:
            yield Finding(level, f"torch cannot use the GPUs: {facts['error']}")
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(facts["architectures"]))]
    for index, gpu in enumerate(facts["gpus"]):
        major, minor = gpu["capability"]
        own, label = 10 * major + minor, f"GPU {index} ({gpu['name']}, compute capability {major}.{minor})"
        if not gpu["error"]:
            versions = f" with CUDA {cuda} and driver {driver}" if cuda and driver else ""
            yield Finding("ok", f"{label} ran a kernel{versions}.")
        elif built_for and not any(10 * major <= architecture <= own for architecture in built_for):
            remedy = _CUDA_12 if own < min(built_for) else "install a newer build of torch"
            text = f"{label} is none that this torch is built for: {' '.join(facts['architectures'])}."
            yield Finding(level, text, f"To use it, {remedy}.")
        else:
            yield Finding(level, f"{label} could not run a kernel: {gpu['error']}")


def check_network() -> Iterator[Finding]:
    if reason := nccl_settings.why_no_rdma():
        text = "Between machines like this one, NCCL would fall back to TCP, which can be many times slower."
        yield Finding("warning", text, reason)
    elif reason := nccl_settings.why_rdma_may_fail():
        yield Finding("warning", f"{reason} NCCL needs more for RDMA.", "Set `ulimit -l unlimited`.")
    else:
        yield Finding("ok", "NCCL can use this machine's RDMA adapter between machines.")
