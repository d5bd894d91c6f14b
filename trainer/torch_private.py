"""Every name of torch's that has no public form. `make test-torch` tries them on other versions."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import ErrorType, _register_process_group
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import DataLoader

COMPILER_MODULE = "torch._dynamo"

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
is_profiling = torch._C._autograd._profiler_enabled
without_subclasses = torch._C.DisableTorchFunctionSubclass
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
DispatchMode = _python_dispatch.TorchDispatchMode

_meshes = itertools.count()

_ONE = torch.ones((), device="cpu")
"""On CPUs a plain number would be made into a tensor for each one that it is added to."""


def count_steps_(steps: list[Tensor]) -> None:
    foreach_add_(steps, _ONE, alpha=1) if steps[0].is_cpu else foreach_add_(steps, 1)


def fused_adam_(group: Mapping[str, Any], *lists: Sequence[Tensor]) -> None:
    """One update with that group's settings, of weights, gradients, both moments and the counted steps."""
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        *lists[:4],
        [],
        lists[4],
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
    return backend_of(dist.group.WORLD, device)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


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


def stub_mesh(device: torch.device, size: int) -> DeviceMesh:
    """As its first member. FSDP asks it only for that, and a stray collective finds no backend and raises."""
    group: Any = dist.ProcessGroup(0, size)  # type: ignore[call-arg]
    group._set_group_name(name := f"shards-{next(_meshes)}")
    _register_process_group(name, group)  # type: ignore[arg-type]
    mesh: Any = DeviceMesh(device.type, list(range(size)), _init_backend=False, _rank=0)
    mesh._dim_group_names, mesh.stub_group = [name], group  # The registry does not keep it alive.
    return mesh  # type: ignore[no-any-return]


def sharded_parameters(unit: Any) -> list[nn.Parameter]:
    """An FSDP module's own, in the order in which its collectives lay them out."""
    return [one.sharded_param for one in _managed_by(unit)]


def unhook_loading(unit: Any) -> None:
    """FSDP would take whatever `load_state_dict` has filled for its own parameters."""
    for one in _managed_by(unit):
        one._post_load_hook_handle.remove()


def start_fsdp(root: Any) -> None:
    """What it would do in its first forward pass."""
    root._get_fsdp_state()._lazy_init()


def _managed_by(unit: Any) -> list[Any]:
    return [one for group in unit._get_fsdp_state()._fsdp_param_groups for one in group.fsdp_params]


def hide_fsdp(module: nn.Module) -> None:
    """transformers' `generate` would look for a default process group."""
    vars(module).pop("_is_fsdp_managed_module", None)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def has_views(tensor: Tensor) -> bool:
    """Beside the tensor itself, the storage's Python object counts."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((parameter._backward_hooks or {}).values())


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def set_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Like setting `data`, which a parameter on the meta device refuses."""
    if not parameter.is_meta:
        parameter.data = data
        return
    other, hooks = nn.Parameter(data, parameter.requires_grad), parameter._backward_hooks
    vars(other).update(vars(parameter))
    torch.utils.swap_tensors(parameter, other)
    if hooks:
        parameter._backward_hooks = hooks
