"""What a worker has built, in brief: its modules and a few samples, before any state is loaded."""

import itertools
import random
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer.data.loader import Probe
from trainer.data.plan import MicroBatch
from trainer.data.sources import label_of
from trainer.layouts.layout import Layout
from trainer.process import seeds
from trainer.tensors.digests import Digest, are_close, hashed, is_dense, read_all, sketch
from trainer.training.workload import Workload

PROBES = {"train": 40, "val": 8}
"""Samples to read, shared among the sources."""
FEWEST_PROBES, SECONDS_FOR_PROBES = 2, 2.0
"""For each source; and when to be content with those, if samples are slow to read."""
ROUNDING = 1e-3
"""Other processors resize an image or draw a normal number with other last bits."""

Digests = dict[str, Digest]


class Fingerprint(NamedTuple):
    """Each digest is under the name that a message gives it."""

    settings: Digests
    """The data's lengths and the like, which have no excuse for differing."""
    samples: Digests
    unsaved: Digests
    """The layers, and tensors that no hand-over carries."""
    frozen: Digests
    initial: Digests
    """Weights and buffers that training will change."""
    unrepeatable: list[str]
    """Sources that gave another sample on a second reading. Their samples are left out."""


def take_fingerprint(workload: Workload, modules: Mapping[str, nn.Module]) -> Fingerprint:
    settings = {name: Digest(hashed(value)) for name, value in workload.identity().items()}
    samples, unrepeatable = _probe(workload)
    for name in workload.val_sources:
        if digest := workload.streams["val", name].digest:
            samples[f"the content of {label_of('val', name)}"] = Digest(hashed(digest))
    return Fingerprint(settings, samples, *_describe_modules(modules, workload.layout), unrepeatable)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Among what both have. A sample may be missing because it was slow to read, or unreadable."""
    return [name for name in first if name in second and not are_close(first[name], second[name], ROUNDING)]


def _probe(workload: Workload) -> tuple[Digests, list[str]]:
    lengths = {
        "train": {name: shape.length for name, shape in workload.plan.sources.items()},
        "val": {name: len(source.dataset) for name, source in workload.val_sources.items()},
    }
    # A stream's index vouches for it, and a probe would fetch a block that training may have passed.
    lengths = {
        split: {name: length for name, length in named.items() if not workload.streams[split, name].all}
        for split, named in lengths.items()
    }
    rounds = itertools.zip_longest(
        *(
            _jobs(split, name, length, max(FEWEST_PROBES, PROBES[split] // len(named)))
            for split, named in lengths.items()
            for name, length in named.items()
        )
    )
    jobs = [job for one in rounds for job in one if job]
    least, deadline = FEWEST_PROBES * sum(map(len, lengths.values())), time.monotonic() + SECONDS_FOR_PROBES
    digests = workload.loader.load(Probe(job) for job in jobs for _ in range(2))
    found: dict[tuple[str, int], Digest] = {}
    unrepeatable = set()
    for position, (job, first, second) in enumerate(zip(jobs, digests, digests, strict=False), start=1):
        label = label_of(job.split, job.source)
        if first and second:
            found[label, job.indices[0]] = Digest(*first)
            if not are_close(first, second, ROUNDING):
                unrepeatable.add(label)
        if position >= least and time.monotonic() > deadline:
            break
    kept = {
        f"sample {index} of {label}": one
        for (label, index), one in found.items()
        if label not in unrepeatable
    }
    return kept, sorted(unrepeatable)


def _jobs(split: Any, name: str, length: int, count: int) -> Iterator[MicroBatch]:
    for index in random.Random(0).sample(range(length), min(length, count)):
        yield MicroBatch(split, name, [index], seeds.derive("probe", index))


def _describe_modules(modules: Mapping[str, nn.Module], layout: Layout) -> tuple[Digests, Digests, Digests]:
    unsaved: Digests = {}
    frozen: Digests = {}
    initial: Digests = {}
    tensors: list[tuple[Digests, str, Tensor]] = []
    for top, module in modules.items():
        own, saved = [*module.named_parameters(), *module.named_buffers()], module.state_dict().keys()
        layers = [type(layer).__name__ for layer in module.modules()]
        unsaved[f"the layers of self.{top}"] = Digest(hashed([layers, [name for name, _ in own]]))
        constants = _frozen_in(module)
        for name, tensor in own:
            if is_dense(whole := layout.as_built(tensor)) and not nn.parameter.is_lazy(tensor):
                kind = unsaved if name not in saved else frozen if tensor in constants else initial
                tensors.append((kind, f"self.{top}.{name}", whole))
    sketches = read_all([sketch(tensor) for _, _, tensor in tensors])
    for (kind, name, tensor), numbers in zip(tensors, sketches, strict=True):
        kind[name] = Digest(hashed([tensor.dtype, list(tensor.shape)]), [numbers])
    return unsaved, frozen, initial


def _frozen_in(module: nn.Module) -> set[Tensor]:
    """Also the buffers of its parts that are frozen as a whole, such as a teacher's running statistics."""
    frozen: set[Tensor] = {one for one in module.parameters() if not one.requires_grad}
    for part in module.modules():
        if (parameters := set(part.parameters())) and parameters <= frozen:
            frozen.update(part.buffers())
    return frozen
