"""Whether all workers hold the same state, and a finite one. Nothing else may become a checkpoint."""

import math
import operator
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.errors import DisagreementError, GroupBroken, NodeFault, NonFiniteError, Outvoted, StateDiscarded
from trainer.tensors import digests
from trainer.tensors.codec import leaves
from trainer.tensors.digests import Digest
from trainer.training.state import TrainState
from trainer.training.workload import Workload

ROUNDING, ROUNDING_IN_16_BITS = 1e-4, 1e-2
"""The share of a tensor's norm by which the updates of unlike devices may drift apart."""
_CAUSES = (
    "Unless a device is faulty, the task changes that in loss() or evaluate(), or with randomness or state "
    "that the trainer cannot see."
)

Checksums = dict[str, int]


class Drift(NamedTuple):
    """A difference of rounding, which a hand-over from `source` mends."""

    source: int
    tensor: str


class Hashes(NamedTuple):
    common: str
    """Of the tensors that must be equal on all workers."""
    rows: str
    """Of those that must be equal on all holders of a shard."""
    values: str


class ReplicaCheck:
    def __init__(self, workload: Workload, state: TrainState) -> None:
        self._workload, self._state = workload, state
        # A mask, or an observer's first bounds, are infinite on purpose.
        built = _tensors_in(state.modules_state())
        self._may_be_infinite = {*_not_finite(built), *(name for name in built if not built[name].numel())}

    def compare(self, group: Group, saved: Mapping[str, Any] | None) -> Drift | None:
        """A worker that passes no state has no say."""
        if group.size == 1:
            return None
        tensors, exact, values = _described(saved or {}, {})
        parts = _common_and_rows(exact, saved or {})
        hashes = group.gather(saved and tuple(map(digests.hashed, (*parts, values))))
        ranks = [rank for rank, some in enumerate(hashes) if some]
        by_shard = [[rank for rank in ranks if rank % group.shards == shard] for shard in range(group.shards)]
        comparisons = [(0, ranks), *((1, peers) for peers in by_shard)]
        if disputes := [
            (part, peers) for part, peers in comparisons if len({hashes[rank][part] for rank in peers}) > 1
        ]:
            self._state.is_sound = False
            try:
                drifts = [self._judge(group, peers, tensors, parts[part]) for part, peers in disputes]
            except GroupBroken:
                raise StateDiscarded(
                    "The workers' states differed, and a worker was lost meanwhile."
                ) from None
            self._state.is_sound = True
            return drifts[0]
        if len({hashes[rank][2] for rank in ranks}) > 1:
            self._workload.warn(
                f"Workers have different values for {_disputed(group, ranks, values)[0]}, and a checkpoint "
                "keeps only one. Change state in after_step(), which all run alike."
            )
        return None

    def hashes(self, saved: Mapping[str, Any], known: Checksums | None = None) -> Hashes:
        """Where they are equal, `compare` would find nothing."""
        _, exact, values = _described(saved, known or {})
        return Hashes(*map(digests.hashed, (*_common_and_rows(exact, saved), values)))

    def non_finite(self, saved: Mapping[str, Any]) -> list[str]:
        # What a task's own `state_dict` returns may hold a placeholder at any time.
        tensors = _tensors_in({part: state for part, state in saved.items() if part != "task"})
        return [
            name
            for name in _not_finite(tensors)
            # A copy of the model has its masks too.
            if self._may_be_infinite.isdisjoint([name, f"model/{name.rpartition('/')[2]}"])
        ]

    def refuse_non_finite(self, names: Sequence[str]) -> None:
        if names:
            self._state.is_sound = False
            raise NonFiniteError(
                f"{names[0]} is not finite after step {self._state.step}, so that step is not saved"
            )

    def _judge(self, group: Group, ranks: list[int], tensors: Mapping[str, Tensor], exact: Any) -> Drift:
        names = _disputed(group, ranks, exact)
        own = {
            name: self._digest(tensors[name], exact[name]) if name in tensors else Digest("")
            for name in names
        }
        narrow = [name for name in names if name in tensors and tensors[name].element_size() < 4]
        gathered = group.gather((own, narrow))
        everyone = {rank: gathered[rank][0] for rank in ranks}
        limits = dict.fromkeys(names, ROUNDING) | dict.fromkeys(gathered[ranks[0]][1], ROUNDING_IN_16_BITS)

        def far_apart(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
            return [name for name in names if not digests.are_close(one[name], other[name], limits[name])]

        found = digests.camps(everyone, lambda *two: not far_apart(*two))
        if len(found) == 1:
            return Drift(max(digests.camps(everyone, operator.eq), key=len)[0], names[0])
        step, right = self._state.step, digests.majority(found, range(group.size))
        if right is None:
            first, second = found[0][0], found[1][0]
            name = far_apart(everyone[first], everyone[second])[0]
            raise DisagreementError(
                f"After step {step}, {group.name_of(first)} and {group.name_of(second)} differ in "
                f"{name}, and no majority tells which is right. {_CAUSES}",
                finding=name,
            )
        faults = {}
        for rank in (rank for rank in ranks if rank not in right):
            name = far_apart(everyone[right[0]], everyone[rank])[0]
            message = f"After step {step}, {group.name_of(rank)} had another {name} than most workers."
            faults[rank] = NodeFault("replica", f"{message} {_CAUSES}", finding=name)
        raise Outvoted(faults, taints_state=True)

    def _digest(self, tensor: Tensor, exact: Any) -> Digest:
        if self._workload.config.train.bitwise or not tensor.is_floating_point():
            return Digest(digests.hashed(exact))
        return Digest(digests.hashed(tensor.shape), [digests.sketch(tensor).tolist()])


def checksums(saved: Mapping[str, Any], memory: Container[int]) -> Checksums:
    """Of its tensors at those addresses."""
    return _checksums_of({name: one for name, one in _tensors_in(saved).items() if one.data_ptr() in memory})


def _checksums_of(tensors: Mapping[str, Tensor]) -> Checksums:
    return dict(zip(tensors, digests.read_all(list(map(digests.checksum, tensors.values()))), strict=True))


def _described(
    saved: Mapping[str, Any], known: Checksums
) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, str]]:
    """Its tensors, the shapes and checksums of those that must be equal, and the values that may differ."""
    tensors, values = _tensors_in(saved), _plain_values_in(saved)
    sums = known | _checksums_of({name: one for name, one in tensors.items() if name not in known})
    exact = {name: (list(one.shape), sums[name]) for name, one in tensors.items()}
    # A task's own counters, and a generator's state, which the trainer seeds anew for each micro-batch.
    for name in [name for name in exact if name.startswith("task/")]:
        if not tensors[name].is_floating_point():
            values[name] = str(exact.pop(name))
    return tensors, exact, values


def _common_and_rows(
    exact: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    rows = saved.get("rows", {})
    return {n: one for n, one in exact.items() if n not in rows}, {
        n: one for n, one in exact.items() if n in rows
    }


def _disputed(group: Group, ranks: Collection[int], own: Mapping[str, Any]) -> list[str]:
    """The weights come first."""
    everyone = [one for rank, one in enumerate(group.gather(own)) if rank in ranks]
    names = sorted(
        {name for one in everyone for name in one}, key=lambda name: (not name.startswith("model/"), name)
    )
    return [name for name in names if any(one.get(name) != everyone[0].get(name) for one in everyone)]


def _tensors_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {}
    for name, value in leaves(state, "/"):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            found[name] = torch.from_numpy(value.copy())
        elif digests.is_dense(value):
            found[name] = value
    return dict(sorted(found.items()))


def _plain_values_in(state: Mapping[str, Any]) -> dict[str, str]:
    values = leaves({part: state.get(part) for part in ("task", "attributes")}, "/")
    return {
        name: str(value)
        for name, value in sorted(values, key=lambda pair: pair[0])
        if isinstance(value, int | float | str)
    }


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    floats = {
        name: one
        for name, one in tensors.items()
        if one.is_floating_point() and one.element_size() > 1 and one.numel()
    }
    bounds = digests.read_all([torch.stack(one.detach().aminmax()).double() for one in floats.values()])
    return [name for name, both in zip(floats, bounds, strict=True) if not all(map(math.isfinite, both))]
