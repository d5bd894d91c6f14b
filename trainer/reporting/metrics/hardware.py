"""The node's memory and GPUs. NVML needs no CUDA context, so asking it never touches the training."""

import contextlib
import os
from typing import Any

import psutil

from trainer.reporting.metrics.families import Exposition


class Hardware:
    def __init__(self, gpus: int) -> None:
        self._gpus = _open_gpus(gpus) if gpus else {}

    def describe(self, out: Exposition) -> None:
        memory = psutil.virtual_memory()
        out.add("node_memory_used_bytes", memory.total - memory.available)
        out.add("node_memory_capacity_bytes", memory.total)
        for gpu, handle in self._gpus.items():
            _describe_gpu(out, gpu, handle)


def _open_gpus(count: int) -> dict[str, Any]:
    """The node's own GPUs, by NVML's index. None without a driver."""
    import pynvml

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = list(map(str, range(count))) if listed is None else [name.strip() for name in listed.split(",")]
    gpus = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        # Where a control group hides the other GPUs, NVML numbers the rest from 0.
        if (present := pynvml.nvmlDeviceGetCount()) <= count:
            names = list(map(str, range(present)))
        for name in names[:count]:
            if name.isdecimal():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(name)
            gpus[str(pynvml.nvmlDeviceGetIndex(handle)) if name.startswith("GPU-") else name] = handle
    return gpus


def _describe_gpu(out: Exposition, gpu: str, handle: Any) -> None:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        out.add("gpu_memory_used_bytes", memory.used, gpu=gpu)
        out.add("gpu_memory_capacity_bytes", memory.total, gpu=gpu)
        # Last, since a MIG slice has no utilisation.
        out.add("gpu_utilization_ratio", pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100, gpu=gpu)
