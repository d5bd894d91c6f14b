"""Sets a process and a task up for the device: threads, determinism, precision and memory layout."""

import contextlib
import os
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainer.config import Config
from trainer.config.model import Train
from trainer.config.units import number_of
from trainer.devices.allocator import keep_freed_memory
from trainer.errors import ConfigError
from trainer.task import Task
from trainer.tensors.batches import to_device

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    half: torch.dtype | None
    """What autocast computes in, or None for fp32."""
    channels_last: bool
    cores: int

    @property
    def precision(self) -> str:
        return next((name for name, dtype in HALVES.items() if dtype == self.half), "fp32")

    @cached_property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else self.device.type

    @cached_property
    def copy_stream(self) -> Any:
        return torch.get_device_module(self.device).Stream()

    def current_stream(self) -> Any:
        return torch.get_device_module(self.device).current_stream(self.device)

    def stopwatch(self) -> "Stopwatch":
        return Stopwatch(on_gpu=self.on_gpu)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.half) if self.half else contextlib.nullcontext()

    def move(self, batch: Any) -> Any:
        return to_device(batch, self.device, self.channels_last)

    def place(self, task: Task, least_bytes: int = 0) -> None:
        """Modules with smaller parameters than `least_bytes` stay where they are."""
        task.device = self.device
        for module in modules_of(task):
            if not least_bytes or _size_of(module) >= least_bytes:
                module.to(self.device)
        if self.channels_last:
            for parameter in task.model.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)


class Stopwatch:
    """Times a stretch of the device's own work, which on a GPU lags behind the host's."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._started = self._stopped = self._mark()

    def stop(self) -> None:
        self._stopped = self._mark()

    def seconds(self) -> float:
        """Only after the host has read something that the device computed since `stop`."""
        if self._on_gpu:
            return float(self._started.elapsed_time(self._stopped) / 1000)
        return float(self._stopped - self._started)

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def set_up_process(config: Config, local_rank: int, workers_on_host: int) -> Runtime:
    """Call before building the task, whose initial weights may depend on the thread count too."""
    train, resources = config.train, config.resources
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = available / workers_on_host
    if resources.cpus:
        cores = min(cores, resources.cpus / resources.workers_per_node)
    cores = max(1, int(cores))
    torch.set_num_threads(train.threads or (1 if train.bitwise else cores))
    device = _device(resources.gpus_per_node, local_rank)
    if train.bitwise:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        choose_gpu_kernels(train)
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    return Runtime(device, _half(train.precision, device), train.channels_last, cores)


def choose_gpu_kernels(train: Train) -> None:
    if train.bitwise:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # With any other kernels, a resume at the same size would differ in the last bits of most conv nets.
    torch.backends.cudnn.deterministic = not train.cudnn_benchmark
    if train.bitwise or train.cudnn_benchmark:
        torch.backends.cudnn.benchmark = train.cudnn_benchmark
    if train.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32


def modules_of(task: Task) -> list[nn.Module]:
    return list(named_modules_of(task).values())


def named_modules_of(task: Task) -> dict[str, nn.Module]:
    attributes = {"model": task.model} | vars(task)
    return {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}


def _size_of(module: nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters() if not nn.parameter.is_lazy(p))


def _device(gpus: int, local_rank: int) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if local_rank >= (visible := torch.cuda.device_count()):
        raise ConfigError(
            f"resources.gpus is {gpus}, but torch {torch.__version__} sees {number_of(visible, 'GPU')} "
            "on this node. Set it to what there is, or to 0 to train on CPUs."
        )
    return torch.device("cuda", local_rank)


def _half(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return HALVES.get(precision)


def check_model(task: Task) -> None:
    name = type(task).__name__
    if not isinstance(getattr(task, "model", None), nn.Module):
        raise ConfigError(f"{name}.__init__ must set self.model to an nn.Module.")
    for module in task.model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise ConfigError(
                "SyncBatchNorm would tie the result to the number of workers. "
                "Use BatchNorm with a larger train.micro_batch_size, or GroupNorm."
            )
    if any(nn.parameter.is_lazy(parameter) for parameter in task.model.parameters()):
        raise ConfigError(f"The model has lazy layers. Run one batch through it in {name}.__init__.")
