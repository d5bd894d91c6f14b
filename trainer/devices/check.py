"""Whether a device computes rightly. Every worker tries its own before it builds the task.

`python -m trainer.devices.check` tries each GPU, and prints JSON for `launcher doctor`.
"""

import json
from typing import Any

import torch

from trainer.errors import NodeFault

_SIZE = 64


def check_devices() -> dict[str, Any]:
    facts: dict[str, Any] = {"cuda": torch.version.cuda, "architectures": [], "gpus": [], "error": None}
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is a CPU build's.
        return facts | {"error": _first_line(error)}
    gpus = [_check_gpu(index) for index in range(torch.cuda.device_count())]
    return facts | {"architectures": torch.cuda.get_arch_list(), "gpus": gpus}


def check_health(device: torch.device) -> None:
    if problem := run_kernel(device):
        raise NodeFault("health", f"{device} failed its health check: {problem}")


def run_kernel(device: torch.device) -> str | None:
    """What went wrong, if anything."""
    try:
        # Small whole numbers, whose products are exact even in TF32.
        numbers = (torch.arange(_SIZE**2) * 7919 % 31 - 15).view(_SIZE, _SIZE)
        there = numbers.to(device, torch.float32)
        wrong = int(((there @ there).cpu() != numbers @ numbers).sum())
    except RuntimeError as error:
        return _first_line(error)
    return f"a product of matrices had {wrong} wrong entries" if wrong else None


def _check_gpu(index: int) -> dict[str, Any]:
    return {
        "name": torch.cuda.get_device_name(index),
        "capability": torch.cuda.get_device_capability(index),
        "error": run_kernel(torch.device("cuda", index)),
    }


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


if __name__ == "__main__":
    print(json.dumps(check_devices()))
