"""Lends a worker's rows to `fully_shard` for each pass, and takes them back.

FSDP is told that it is the first shard on every worker. So it never has a short or an empty one, and a worker
can take over any shard without being wrapped again.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.errors import ConfigError
from trainer.layouts.fsdp.casts import Casts
from trainer.layouts.fsdp.loans import Loan
from trainer.layouts.fsdp.replica import Replica, Want
from trainer.layouts.fsdp.scratch import Scratch
from trainer.layouts.initial import places_in

T = TypeVar("T")
Sink = Callable[[int, Tensor, Mapping[Tensor, Tensor]], None]
"""Gets a unit, its gradients with a row for each shard, and the columns of each parameter among those."""


@dataclass
class Unit:
    """A block, or the root with all that is in no block."""

    name: str
    loans: list[Loan]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [loan.parameter for loan in self.loans]


class _Root(nn.Module):
    """FSDP must see a pass begin and end, and `loss` may call any part of the model, or several."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class _Collective:
    """What FSDP takes in the place of its own."""

    def __init__(self, scratch: Scratch, call: Callable[[Tensor, Tensor], None]) -> None:
        self._scratch, self._call = scratch, call

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._scratch.take(size[0], dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._call(output_tensor, input_tensor)


class Engine:
    def __init__(
        self,
        modules: Collection[nn.Module],
        blocks: Mapping[nn.Module, str],
        shapes: Mapping[Tensor, torch.Size],
        *,
        shards: int,
        device: torch.device,
        casts: bool,
    ) -> None:
        """`shapes` are the whole ones of the parameters that have been cut down to rows."""
        from torch.distributed.fsdp import FSDPModule, fully_shard  # Slow, and few runs need it.

        if not hasattr(FSDPModule, "reset_iter_state"):
            raise ConfigError(f"train.shards needs torch 2.13 or later, and this is {torch.__version__}.")
        self._root: Any = _Root(modules)
        self._shards, self._mesh = shards, torch_private.stub_mesh(device, shards)
        places = places_in(self._root)
        names: dict[Tensor, str] = {one: name for name, one in self._root.parts.named_parameters()}
        self._loans = [
            Loan(one, names[one].partition(".")[2], places[one], shape) for one, shape in shapes.items()
        ]
        self.whole = [one for one in self._root.parameters() if one not in shapes]
        """Parameters that every worker holds all of, such as a single number."""
        self.scratch = Scratch(device)
        self.sink: Sink | None = None
        self.look: Callable[[Sequence[Tensor]], None] | None = None
        self._is_running = self._checks_writes = False
        self._unsummed: set[Tensor] = set()
        self._writes: list[tuple[Loan, Tensor]] = []
        for loan in self._loans:
            loan.stand_in()
        self.units = [
            Unit("the layers outside them", []),
            *(Unit(f"self.{name}", []) for name in blocks.values()),
        ]
        for index, module in reversed(list(enumerate([self._root, *blocks]))):
            self._wrap(
                index, module, functools.partial(fully_shard, mesh=self._mesh, ignored_params=set(self.whole))
            )
            if index and casts:
                Casts(module, device, is_forward=lambda: self._is_running)
        for loan in self._loans:
            loan.wrapped(self._mesh)
            loan.lend()
        torch_private.start_fsdp(self._root)  # Or a first pass would seem to change the task's layers.
        for loan in self._loans:
            loan.take_back()
        for layer in set(self._root.modules()) - {one for block in blocks for one in block.modules()}:
            torch_private.hide_fsdp(layer)
        self.replica = Replica([unit.name for unit in self.units], self._own_rows)

    @contextlib.contextmanager
    def together(self, *, alike: bool) -> Iterator[None]:
        for loan in self._loans:
            loan.follow_changes()
        self.replica.alike, self._checks_writes, self._unsummed, self._writes = alike, True, set(), []
        yield
        self.replica.serve(until=Want.NO_MORE_TURNS)
        self._refuse_writes()
        for parameter in self._unsummed:  # So that the state sees a gradient that nothing would apply.
            parameter.grad = torch.zeros_like(parameter)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        for loan in self._loans:
            loan.lend()
        try:
            yield
            for loan in self._loans:
                loan.refuse_bypass()
        finally:
            self._root.reset_iter_state()
            for loan in self._loans:
                loan.take_back()
        self.replica.serve(until=Want.NEXT_TURN)

    def run(self, work: Callable[[], T]) -> T:
        self._is_running = True
        try:
            return self._root(work)  # type: ignore[no-any-return]
        finally:
            self._is_running = self._checks_writes = False

    def leave_unsummed(self, parameters: Collection[Tensor]) -> None:
        self._unsummed.update(parameters)

    def _wrap(self, index: int, module: Any, fully_shard: Callable[[nn.Module], object]) -> None:
        unit = self.units[index]
        module.register_forward_hook(torch.compiler.disable(functools.partial(self._before_resharding, unit)))
        fully_shard(module)
        loans = {loan.current: loan for loan in self._loans}
        unit.loans = [loans[one] for one in torch_private.sharded_parameters(module)]
        if len(kinds := {str(one.dtype) for one in unit.parameters if one.requires_grad}) > 1:
            raise ConfigError(
                f"Under train.shards the trained weights of a block must have one type, but those of "
                f"{unit.name} are {' and '.join(sorted(kinds))}."
            )
        module.register_forward_pre_hook(
            torch.compiler.disable(functools.partial(self._after_gathering, unit))
        )
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(
            _Collective(self.scratch, lambda output, _: self.replica.gather(index, output))
        )
        module.set_custom_reduce_scatter(
            _Collective(self.scratch, lambda _, gradients: self._reduce(index, gradients))
        )
        torch_private.unhook_loading(module)

    def _after_gathering(self, unit: Unit, *_: Any) -> None:
        for loan in unit.loans:
            loan.gathered()

    def _before_resharding(self, unit: Unit, _: nn.Module, __: Any, output: Any) -> Any:
        if self._checks_writes:
            self._writes += [(loan, loan.is_written(self.replica.group.rank)) for loan in unit.loans]

        def is_view(one: Any) -> bool:
            return isinstance(one, Tensor) and one.requires_grad and torch_private.is_view(one)

        # An operation in place on a view would drop the hook by which FSDP gathers for the backward pass.
        if any(map(is_view, torch_private.tree_leaves(output))):
            return torch_private.tree_map(lambda one: one.clone() if is_view(one) else one, output)
        return None

    def _reduce(self, index: int, gradients: Tensor) -> None:
        """FSDP's own result stays unset, and is dropped."""
        if self._is_running:
            raise ConfigError("Under train.shards, loss() cannot call backward(). Return the loss instead.")
        loans = [loan for loan in self.units[index].loans if loan.take_gradient_mark()]
        by_shard = gradients.view(self._shards, -1)
        columns = by_shard.split([loan.rows.numel() for loan in loans], dim=1)
        if self.look:
            self.look([gradients])
        if self.sink:
            self.sink(
                index, by_shard, {loan.parameter: one for loan, one in zip(loans, columns, strict=True)}
            )

    def _own_rows(self, index: int) -> Tensor:
        rows = [loan.rows.view(-1).view(torch.uint8) for loan in self.units[index].loans]
        output = self.scratch.take(self._shards * (length := sum(map(len, rows))), torch.uint8)
        torch.cat(rows, out=output[:length])
        return output

    def _refuse_writes(self) -> None:
        if self._writes and any(found := torch.stack([one for _, one in self._writes]).tolist()):
            raise ConfigError(
                f"A forward pass writes into {self._writes[found.index(True)][0].name}. Under train.shards "
                "that is a copy, so the change would be lost. Make it in after_step(), or use a buffer."
            )
