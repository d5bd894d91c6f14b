"""Every name of torch's that has no public form. `make test-torch` tries them on other versions."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import ErrorType
from torch.utils.data import DataLoader

COMPILER_MODULE = "torch._dynamo"

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
is_profiling = torch._C._autograd._profiler_enabled

_ONE = torch.ones((), device="cpu")
"""On CPUs a plain number would be made into a tensor for each one that it is added to."""


def fused_adam_step(group: Mapping[str, Any], parameters: Sequence[Tensor], states: Sequence[Any]) -> None:
    """One update of a fused Adam's or AdamW's parameter group."""
    means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    foreach_add_(steps, _ONE, alpha=1) if steps[0].is_cpu else foreach_add_(steps, 1)
    kernel(
        list(parameters),
        [parameter.grad for parameter in parameters],  # type: ignore[misc]
        means,
        squares,
        [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )


def with_layer_versions(weights: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Without their version numbers, some layers take the weights for an ancient format."""
    versioned: Any = OrderedDict(weights)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    return versioned  # type: ignore[no-any-return]


def stop_loader_processes(loader: DataLoader[Any]) -> None:
    loader._iterator._shutdown_workers()  # type: ignore[union-attr]


def default_backend(device: torch.device) -> Any:
    world: Any = dist.group.WORLD
    return world._get_backend(device)


def gloo_backend(
    store: Any, rank: int, size: int, address: str, *, connect_timeout: timedelta, timeout: timedelta
) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = connect_timeout
    backend = gloo(store, rank, size, options)
    backend._set_default_timeout(timeout)
    return backend


def nccl_options(name: str, size: int, timeout: timedelta) -> Any:
    """For a non-blocking communicator, whose calls give up when a peer dies while it connects."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.config.blocking = 0
    options.group_name = name
    options.global_ranks_in_group = list(range(size))
    return options


def all_gather(backend: Any, output: Tensor, own: Tensor) -> dist.Work:
    return backend._allgather_base(output, own)  # type: ignore[no-any-return]


def has_timed_out(nccl: Any) -> bool:
    """The watchdog marks a timeout on its own copy of a collective, and ours stays pending for good."""
    return bool(nccl.get_error() == ErrorType.TIMEOUT)
