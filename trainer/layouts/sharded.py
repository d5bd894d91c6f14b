"""`train.shards`: a worker holds some rows of each parameter, and of its gradient, moments and average.

The task's own parameter objects shrink to those rows. So outside a pass, the optimizer, the saver and a
hand-over all see an ordinary model, only a smaller one. Every shard has the same shapes, padded with zeros.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.checkpoint.weights import plain_name
from trainer.config import Config
from trainer.devices.runtime import named_modules_of
from trainer.distributed.gradients import GradientSum
from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.inspection.objects import is_constant, is_metric, reachable
from trainer.layouts.blocks import find_blocks
from trainer.layouts.elementwise import Rows
from trainer.layouts.fsdp.engine import Engine
from trainer.layouts.fsdp.gradients import ShardedSum
from trainer.layouts.initial import InitialWeights
from trainer.layouts.layout import Layout, Section
from trainer.layouts.norms import squares
from trainer.run.identity import refuse_changes
from trainer.task import Task
from trainer.tensors.codec import leaves
from trainer.tensors.digests import is_dense
from trainer.tensors.shards import rows_of
from trainer.tensors.stored import Stored

T = TypeVar("T")
_WEIGHT = re.compile(r"(?:model|averaged)/(?P<name>[^/]+)|attributes/(?P<attribute>[^/]+)/(?P<inner>[^/]+)")
_MOMENT = re.compile(r"(?:.*/)?optimizer/(?P<name>[^/]+)/.*")


class Sharded(Layout):
    def __init__(self, task: Task, config: Config, device: torch.device) -> None:
        self._train, self._device, self.shards = config.train, device, config.train.shards
        self._modules = _modules_to_shard(task)
        self.blocks = find_blocks(self._modules, config.train.blocks)
        self._initial: InitialWeights | None = InitialWeights(task, config.train)
        everything = list(nn.ModuleList(self._modules.values()).parameters())
        self._named = _saved_parameters(self._modules)
        of_model = set(task.model.parameters())
        self._copies_on_meta = {
            name
            for name, one in self._modules.items()
            if any(p.is_meta for p in set(one.parameters()) - of_model)
        }
        saved = set(self._named.values())
        # A worker can get another shard only of what is saved, and so is handed over.
        self._shapes: dict[Tensor, torch.Size] = {
            one: one.shape for one in everything if one in saved and _can_be_cut(one)
        }
        self._named = {name: one for name, one in self._named.items() if one in self._shapes}
        self._built: dict[Tensor, Tensor] = {one: one.detach() for one in self._shapes}
        for one in everything:
            if one in self._shapes:
                torch_private.set_data(one, torch.zeros(self._own_shape(one), dtype=one.dtype))
            elif one.is_meta and one not in saved:
                raise ConfigError(
                    "Under train.shards, a parameter on the meta device must be in its module's state_dict."
                )
            elif one.is_meta:
                torch_private.set_data(one, torch.zeros(one.shape, dtype=one.dtype))
        self._task, self._shard, self._rows = task, 0, Rows()
        self._of_task: dict[str, Tensor] = {}
        """The parameters that the task's own `state_dict` returns, by their paths in the state."""

    @property
    def waited(self) -> float:  # type: ignore[override]
        return self._engine.replica.waited

    def on_device(self) -> None:
        options = {"shards": self.shards, "device": self._device, "casts": not self._train.compile}
        self._engine = Engine(self._modules.values(), self.blocks, self._shapes, **options)  # type: ignore[arg-type]

    def attach(self, group: Group, while_waiting: Callable[[], Section]) -> None:
        self._shard, by_address = group.shard, {one.data_ptr(): one for one in self._shapes}
        own = {path: one for path, one in leaves(self._task.state_dict(), "/", "task") if is_dense(one)}
        self._of_task = {
            path: by_address[at] for path, one in own.items() if (at := one.data_ptr()) in by_address
        }
        self._engine.replica.attach(group, while_waiting)
        for parameter, whole in self._built.items():  # Also before a restore, which may lack a module.
            if not whole.is_meta:
                self._keep(parameter, whole)

    def as_built(self, tensor: Tensor) -> Tensor:
        return self._built.get(tensor, tensor)

    def start(self, *, as_built: bool, restored: Mapping[str, Any] | None = None) -> None:
        initial, self._built, self._initial = self._initial, {}, None
        if as_built:
            assert initial
            initial.deliver(self._keep)
        if restored and (absent := self._copies_on_meta - set(restored.get("attributes", ()))):
            raise ConfigError(
                f"self.{min(absent)} is on the meta device, and the checkpoint has no weights for it."
            )

    def together(self, *, alike: bool = False) -> Section:
        return self._engine.together(alike=alike)

    def turn(self) -> Section:
        return self._engine.turn()

    def run(self, method: Callable[..., T], *arguments: Any) -> T:
        return self._engine.run(lambda: method(*arguments))

    def on_own_rows(self, what: str, *, reads: bool = True) -> Section:
        return self._rows.guarded({one: shape[0] for one, shape in self._shapes.items()}, what, reads=reads)

    @contextlib.contextmanager
    def showing_gradients(self, look: Callable[[Sequence[Tensor]], None]) -> Iterator[None]:
        self._engine.look = look
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._engine, "look", None)
            for parameter in (one for one in self._engine.whole if one.requires_grad):
                stack.enter_context(parameter.register_hook(lambda gradient: look([gradient])))
            yield

    def gradient_sum(self, parameters: Sequence[Tensor], group: Group, *, shared: bool) -> GradientSum:
        return ShardedSum(self._engine, parameters, group, bitwise=self._train.bitwise)

    def norms(self, gradients: GradientSum) -> Callable[[], list[Tensor]]:
        replica = self._engine.replica.group
        replica.start_sum(total := squares(gradients.sums(), self._device, exact=self._needs_exact_norm))
        replica.seal()
        return lambda: [total.sqrt()]

    def rows_in(self, saved: Mapping[str, Any]) -> dict[str, int]:
        tensors = {path: one for path, one in leaves(saved, "/") if is_dense(one) and one.numel()}
        lengths = {
            one.data_ptr(): self._shapes[owner][0]
            for path, one in tensors.items()
            if (owner := self._owner_of(path)) is not None and one.shape == owner.shape
        }
        for path in (path for path, one in tensors.items() if one.data_ptr() not in lengths):
            if self._rows.whole_length(tensors[path]):
                raise ConfigError(
                    f"The state has a copy of sharded weights at {path}, which a checkpoint cannot place. "
                    "Under train.shards, keep it in a module of its own, or in an optimizer's `state`."
                )
        return {path: lengths[one.data_ptr()] for path, one in tensors.items() if one.data_ptr() in lengths}

    def rows_to_keep(self, paths: Sequence[str], shape: torch.Size) -> range | None:
        for path in paths:
            if (owner := self._owner_of(path)) is None:
                continue
            if _WEIGHT.fullmatch(path):
                refuse_changes(*({f"the shape of {path}": list(one)} for one in (shape, self._shapes[owner])))
            if shape == self._shapes[owner]:
                return rows_of(shape[0], self._shard, self.shards)
        return None

    def gathered_bytes(self) -> int:
        # Weights and gradients, each also in its collective's buffer. A backward pass fetches a block ahead.
        rest, *blocks = (
            self.shards * sum(one.nbytes * (1 + one.requires_grad) for one in unit.parameters)
            for unit in self._engine.units
        )
        return max(2 * rest, rest + 2 * max(blocks, default=0))

    def _own_shape(self, parameter: Tensor) -> list[int]:
        rows, *rest = self._shapes[parameter]
        return [len(rows_of(rows, 0, self.shards)), *rest]

    def _owner_of(self, path: str) -> Tensor | None:
        if not (match := _WEIGHT.fullmatch(path) or _MOMENT.fullmatch(path)):
            return self._of_task.get(path)
        if not match["name"]:
            return self._named.get(f"{match['attribute']}.{plain_name(match['inner'])}")
        # An optimizer that is an attribute of the task has the module's name in its own.
        return self._named.get(f"model.{plain_name(match['name'])}", self._named.get(match["name"]))

    def _keep(self, parameter: Tensor, whole: Tensor | Stored) -> None:
        if parameter not in self._shapes:
            parameter.detach().copy_(whole[...])
            return
        rows = rows_of(whole.shape[0], self._shard, self.shards)
        own = whole[rows.start : rows.stop]
        parameter.detach()[: len(own)] = own


def _modules_to_shard(task: Task) -> dict[str, nn.Module]:
    """Those beside the model too, so that a teacher's rows line up with it. But none that the data runs."""
    of_data = {
        id(one)
        for one in reachable([getattr(task, "train_data", None), task.val_data], lambda one: one is not task)
    }
    return {
        name: module
        for name, module in named_modules_of(task).items()
        if name == "model"
        or not (id(module) in of_data or is_constant(module) or any(map(is_metric, module.modules())))
    }


def _saved_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """By their names in the modules' `state_dict`s, and by those that an optimizer's state gives them."""

    def memory(tensor: Tensor) -> object:
        return tensor.layout == torch.strided and (
            tensor.untyped_storage(),
            tensor.storage_offset(),
            tensor.shape,
        )

    found: dict[str, Tensor] = {}
    for attribute, module in modules.items():
        own = {memory(one): one for one in module.parameters() if _can_be_cut(one) or one.is_meta}
        entries = ((name, one) for name, one in module.state_dict().items() if isinstance(one, Tensor))
        saved: dict[str, Tensor] = {name: own[memory(one)] for name, one in entries if memory(one) in own}
        known = set(saved.values())
        saved |= {name: one for name, one in module.named_parameters() if one in known}
        found |= {f"{attribute}.{plain_name(name)}": one for name, one in saved.items()}
    return found


def _can_be_cut(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and bool(parameter.ndim and parameter.numel()) and not parameter.is_inference()
