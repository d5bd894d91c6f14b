"""`python -m trainer.devices.check` runs a kernel on each GPU, and prints JSON for `launcher doctor`."""

import json
from typing import Any

import torch


def check_devices() -> dict[str, Any]:
    facts: dict[str, Any] = {"cuda": torch.version.cuda, "architectures": [], "gpus": [], "error": None}
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is a CPU build's.
        return facts | {"error": _first_line(error)}
    gpus = [_check_gpu(index) for index in range(torch.cuda.device_count())]
    return facts | {"architectures": torch.cuda.get_arch_list(), "gpus": gpus}


def run_kernel(device: torch.device) -> str | None:
    """What went wrong, if anything."""
    try:
        ones = torch.ones(64, 64, device=device)
        total = (ones @ ones).sum().item()
    except RuntimeError as error:
        return _first_line(error)
    return None if total == 64**3 else f"a product of matrices gave {total} instead of {64**3}"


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
