"""Buffers (BatchNorm statistics) follow micro-batch 0, as they follow rank 0 in DDP.

Every micro-batch sees them as they were when the step began, whatever ran on the same worker before it.
"""

import itertools

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.distributed.group import Group


class Buffers:
    def __init__(self, model: nn.Module, group: Group) -> None:
        saved = model.state_dict().keys()
        paths = [path.rpartition(".") for path, _ in model.named_buffers() if path in saved]
        # Looked up anew each time, since a layer may rebind a buffer instead of writing into it.
        self._slots = [(model.get_submodule(owner), name) for owner, _, name in paths]
        self._slots.sort(key=lambda slot: (-getattr(*slot).element_size(), str(getattr(*slot).dtype)))
        self._group = group
        live = self._live()
        lengths = (len(list(same)) for _, same in itertools.groupby(live, lambda buffer: buffer.dtype))
        self._runs = [slice(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(lengths)])]
        self._at_start = [torch.empty_like(buffer) for buffer in live]
        sizes = [buffer.nbytes for buffer in live]
        self._message = torch.empty(sum(sizes), dtype=torch.uint8, device=group.device)
        parts = zip(self._message.split(sizes), live, strict=False)
        self._after_first = [part.view(buffer.dtype).view(buffer.shape) for part, buffer in parts]

    def begin_step(self) -> None:
        self._copy(self._at_start, self._live())

    def after_micro_batch(self, index: int) -> None:
        if index == 0:
            self._copy(self._after_first, self._live())
        self.rewind()

    def rewind(self) -> None:
        self._copy(self._live(), self._at_start)

    def start_exchange(self) -> None:
        if self._slots:
            self._group.start_broadcast(self._message, root=0)

    def commit(self) -> None:
        self._copy(self._live(), self._after_first)

    def _live(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """By dtype, since on a GPU a list of mixed ones takes a kernel for each tensor."""
        for run in self._runs:
            with torch.no_grad():
                torch_private.foreach_copy_(targets[run], sources[run])
