"""Keeps out a node that has built another task than the rest, as from a stale mount."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trainer.checks.fingerprint import Digests, Fingerprint, differences, take_fingerprint
from trainer.distributed.group import Group
from trainer.errors import DisagreementError, NodeFault, Outvoted
from trainer.tensors.digests import camps, hashed, majority
from trainer.training.workload import Workload

_WAY_OUT = "If the task draws that at random, seed it. recovery.compare_nodes: false turns this check off."


class NodeCheck:
    def __init__(self, workload: Workload, modules: Mapping[str, nn.Module], submission: int) -> None:
        self._workload, self._submission = workload, submission
        is_on = workload.config.recovery.compare_nodes
        self._own = take_fingerprint(workload, modules) if is_on else Fingerprint({}, {}, {}, {}, {}, [])
        self.hash = hashed(self._own)
        """If all of a group's are equal, there is nothing to `compare`."""
        self._samples = self._own.samples
        for label in self._own.unrepeatable:
            self._warn_of_unrepeatable(label)

    def compare(self, group: Group, trusted: int | None) -> None:
        """With the `trusted` rank, which has the run's state. At a start the majority of nodes is right."""
        everyone = [Fingerprint(*one) for one in group.gather(self._own)]
        digests = dict(enumerate(self._comparable(everyone, group)))
        found = camps(digests, lambda one, other: not differences(one, other))
        if len(found) == 1:
            return
        right = majority(found, group.nodes) if trusted is None else next(c for c in found if trusted in c)
        if right is None:
            first, second = found[0][0], found[1][0]
            raise DisagreementError(
                f"{group.name_of(first)} and {group.name_of(second)} differ in "
                f"{_listed(differences(digests[first], digests[second]))}, and no majority tells which is "
                f"right. Give all nodes the same files. {_WAY_OUT}"
            )
        wrong = {
            rank: differences(digests[right[0]], one) for rank, one in digests.items() if rank not in right
        }
        faults = {rank: _fault(group, rank, names, "the others") for rank, names in wrong.items()}
        if len({group.nodes[rank] for rank in right}) == 1:  # It was only first. Two that agree outweigh it.
            for rank, fault in faults.items():
                fault.finding = wrong[rank][0]
        raise Outvoted(faults)

    def record(self, group: Group) -> dict[str, Any]:
        """For a checkpoint's manifest. The keys are stored format."""
        samples = {name: list(digest) for name, digest in self._samples.items()}
        return {"submission": self._submission, "node": group.nodes[group.rank], "samples": samples}

    def changes_since(self, recorded: dict[str, Any], group: Group) -> str:
        """In words. Within a submission they are the fault of nodes that have replaced those that saved."""
        names = group.decide(lambda: differences(self._samples, recorded["samples"]))
        if names and recorded["submission"] == self._submission and recorded["node"] not in group.nodes:
            saver = f"{recorded['node']}, which saved the checkpoint,"
            raise Outvoted({rank: _fault(group, rank, names, saver) for rank in range(group.size)})
        return _listed(names)

    def _comparable(self, everyone: Sequence[Fingerprint], group: Group) -> list[Digests]:
        """Without what differs even on one node, since that says nothing of nodes."""
        digests = [one.samples | one.unsaved for one in everyone]
        alike = camps(
            {rank: one.initial for rank, one in enumerate(everyone)}, lambda *two: not differences(*two)
        )
        if len(alike) == 1 or any(len({group.nodes[rank] for rank in camp}) > 1 for camp in alike):
            digests = [some | one.frozen | one.initial for some, one in zip(digests, everyone, strict=True)]
        else:
            first, second = (camp[0] for camp in alike[:2])
            self._workload.warn(
                f"{group.name_of(first)} and {group.name_of(second)} have built the task with other values "
                f"in {_listed(differences(everyone[first].initial, everyone[second].initial))}. All take "
                "those of one worker, so the result may depend on which that is."
            )
        neighbours = itertools.pairwise(sorted(range(group.size), key=group.nodes.__getitem__))
        excused = {
            name
            for one, other in neighbours
            if group.nodes[one] == group.nodes[other]
            for name in differences(digests[one], digests[other])
        }
        if excused:
            self._warn_of_unrepeatable(min(excused))
        for label in {label for one in everyone for label in one.unrepeatable}:
            self._warn_of_unrepeatable(label)
            excused |= {name for some in digests for name in some if name.endswith(f" of {label}")}
        self._samples = {name: one for name, one in self._samples.items() if name not in excused}
        return [
            one.settings | {name: digest for name, digest in some.items() if name not in excused}
            for some, one in zip(digests, everyone, strict=True)
        ]

    def _warn_of_unrepeatable(self, what: str) -> None:
        self._workload.warn(
            f"Even on one node and with the same seed, {what} comes out differently each time. So the result "
            "is not repeatable, and a node with other files may go unnoticed.",
            kind="unrepeatable",
        )


def _fault(group: Group, rank: int, names: Sequence[str], others: str) -> NodeFault:
    return NodeFault(
        "differs", f"{group.name_of(rank)} differs from {others} in {_listed(names)}. {_WAY_OUT}"
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)
