"""How the workers of one replica meet for FSDP's collectives.

Before each, they tell each other what they want. So one with nothing to compute needs no made-up batch: it
just serves its rows, and takes in its gradients. And workers that have come to different blocks find that
out, where they would otherwise swap the wrong weights. On GPUs only the hosts wait for this exchange.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.errors import ConfigError


class Want(enum.IntEnum):
    NO_MORE_TURNS = 0
    NEXT_TURN = 1
    WEIGHTS = 2
    REDUCTION = 3


class _Wish(NamedTuple):
    want: int
    unit: int = 0
    micro_batch: int = 0


Reduce = Callable[[int, Mapping[int, int], Tensor | None], None]
"""Gets a unit, the micro-batch of each shard's worker that has gradients for it, and this worker's."""


class Replica:
    def __init__(self, names: Sequence[str], own_rows: Callable[[int], Tensor]) -> None:
        """`names` are those of the units. `own_rows` gives an output for `gather`, as bytes."""
        self._names, self._own_rows = names, own_rows
        self.waited, self.alike = 0.0, False
        self.reduce: Reduce = lambda *_: None

    def attach(
        self, group: Group, while_waiting: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        assert group.parts
        self.group, self._hosts, self._while_waiting = group.parts.replica, group.parts.hosts, while_waiting

    def gather(self, unit: int, output: Tensor) -> None:
        """`output` begins with this worker's rows, as FSDP takes it for the first."""
        with self._waiting():
            self._meet(_Wish(Want.WEIGHTS, unit), output.view(torch.uint8))

    def send_gradients(self, unit: int, micro_batch: int, gradients: Tensor) -> None:
        with self._waiting():
            self._meet(_Wish(Want.REDUCTION, unit, micro_batch), gradients)

    def serve(self, until: Want) -> None:
        """Until no worker wants more than that."""
        with self._waiting():
            while self._meet(_Wish(until), None) > until:
                pass
            if until == Want.NO_MORE_TURNS:
                self.group.seal()

    def _meet(self, own: _Wish, payload: Tensor | None) -> int:
        everyone = torch.empty(self._hosts.size * len(own), dtype=torch.int64)
        self._hosts.start_gather(everyone, torch.tensor(own))
        self._hosts.wait()
        self.group.waiting_since = None  # The device may lag behind, but the replica is getting on.
        wishes = [_Wish(*one) for one in everyone.view(-1, len(own)).tolist()]
        wanted = sorted({wish[:2] for wish in wishes if wish.want >= Want.WEIGHTS})
        if self.alike and wanted[1:]:
            self._refuse([unit for _, unit in wanted])
        for want, unit in wanted:
            mine = payload if own[:2] == (want, unit) else None
            if want == Want.WEIGHTS:
                self._gather(self._own_rows(unit) if mine is None else mine)
            else:
                self.reduce(
                    unit,
                    {n: one.micro_batch for n, one in enumerate(wishes) if one[:2] == (want, unit)},
                    mine,
                )
        return max(wish.want for wish in wishes)

    def _gather(self, output: Tensor) -> None:
        group, by_shard = self.group, output.view(self.group.size, -1)
        group.start_gather(output, by_shard[group.rank].copy_(by_shard[0]))
        group.follow()

    def _refuse(self, units: Sequence[int]) -> None:
        names = " and ".join(
            dict.fromkeys(self._names[unit] if unit < len(self._names) else "the rest" for unit in units)
        )
        raise ConfigError(
            f"Micro-batches of one step take different ways through the model's blocks, at {names}. Under "
            "train.shards a block cannot be skipped or chosen by the data. In train.blocks, name the layers "
            "that make that choice inside them, or only those that always run."
        )

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        with self._while_waiting():
            yield
        self.waited += time.perf_counter() - started
