"""This machine's GPUs, found without importing torch."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from trainer.distributed.nccl_settings import SHARING_A_GPU

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DEVICES = Path("/dev")


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` would name them: AMD's under a ROCm build of torch, else NVIDIA's."""
    amd = "+rocm" in torch_version()
    for variable in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if amd else ("CUDA_VISIBLE_DEVICES",):
        if (listed := os.environ.get(variable)) is not None:
            return [device for device in listed.split(",") if device and not device.startswith("-")]
    return [str(index) for index in range(_count_amd_gpus())] if amd else _nvidia_gpus()


def node_environment(gpus: Sequence[str], per_node: int, index: int) -> dict[str, str]:
    """Gives one of several nodes on this box its part of `gpus`, in which a GPU may be listed twice."""
    own = ",".join(gpus[index * per_node : (index + 1) * per_node])
    environment = {"CUDA_VISIBLE_DEVICES": own}
    if "HIP_VISIBLE_DEVICES" in os.environ:
        environment["HIP_VISIBLE_DEVICES"] = own
    if len(set(gpus)) < len(gpus) or any(map(is_mig_slice, gpus)):
        # NCCL refuses two ranks on one card, unless it takes them for different hosts.
        environment |= SHARING_A_GPU | {"NCCL_HOSTID": f"node{index}"}
    return environment


def is_mig_slice(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def torch_version() -> str:
    """Empty if torch is not installed."""
    from importlib import metadata  # Slow to import, and most commands do without it.

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""


def nvidia_smi(*arguments: str) -> str:
    """Empty without a working driver."""
    if not shutil.which("nvidia-smi"):
        return ""
    answer = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)
    return answer.stdout if answer.returncode == 0 else ""


def _nvidia_gpus() -> list[str]:
    """A card that is cut into MIG slices is listed before them, and only they can be used."""
    names = re.findall(r"\b(?:GPU|MIG)-[\w/-]+", nvidia_smi("-L"))
    cut = {name for name, following in itertools.pairwise(names) if is_mig_slice(following)}
    return [name for name in names if is_mig_slice(name) or name not in cut]


def _count_amd_gpus() -> int:
    if (listed := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        return len([device for device in listed.split(",") if device])
    count = 0
    for path in _AMD_NODES.glob("*/properties"):
        # The driver lists CPUs too, and in a container GPUs that were not passed in.
        with contextlib.suppress(OSError):
            facts = dict(line.split() for line in path.read_text().splitlines())
            render_node = _DEVICES / f"dri/renderD{facts['drm_render_minor']}"
            count += facts["simd_count"] != "0" and render_node.exists()
    return count
