"""Short stand-ins for tensors, by which workers compare what they have without sending it."""

import dataclasses
import functools
import hashlib
import math
import numbers
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_DIRECTIONS, _PERIOD, _ROWS_AT_ONCE = 4, 4099, 1024
_MOST_PARTS = 64
"""Of one sample's floating-point tensors and numbers, which are sketched one by one."""


class Digest(NamedTuple):
    exact: str
    """A hash of what must be equal."""
    sketches: Sequence[Sequence[float]] = ()
    """Of what may differ by rounding."""


def hashed(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()


def is_dense(value: Any) -> bool:
    special = isinstance(value, Tensor) and (value.is_quantized or value.is_meta or value.is_nested)
    return isinstance(value, Tensor) and value.layout == torch.strided and not special


def checksum(tensor: Tensor) -> Tensor:
    """Any flipped bit changes it. It does not depend on the layout or the device."""
    words, tail = as_words(tensor)
    return words.sum() + tail.sum() if len(tail) else words.sum()


def as_words(tensor: Tensor, multiple_of: int = 1) -> tuple[Tensor, Tensor]:
    """Its bytes as 64-bit words, and the rest. A narrower sum may miss that all values have moved alike."""
    data = tensor.detach().resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    edge = len(data) - len(data) % (8 * multiple_of)
    return data[:edge].view(torch.int64), data[edge:]


def read_all(numbers: Sequence[Tensor]) -> list[Any]:
    """Tensors of one shape and type, with one wait for each device."""
    values: dict[int, Any] = {}
    for device in {one.device for one in numbers}:
        places = [index for index, one in enumerate(numbers) if one.device == device]
        values |= zip(places, torch.stack([numbers[index] for index in places]).tolist(), strict=True)
    return [values[index] for index in range(len(numbers))]


def sketch(tensor: Tensor) -> Tensor:
    """Its norm, and its products with a few fixed random vectors. Those keep distances, roughly."""
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().reshape(-1)
    directions = _directions(flat.device)
    total = directions.new_zeros(1 + _DIRECTIONS)
    for part in flat.split(_PERIOD * _ROWS_AT_ONCE):
        folded = part.double().nan_to_num(1e30, 2e30, -2e30)
        total[0] += folded @ folded
        if len(folded) > _PERIOD:
            folded = torch.nn.functional.pad(folded, (0, -len(folded) % _PERIOD)).view(-1, _PERIOD).sum(0)
        total[1:] += folded @ directions[: len(folded)]
    total[0].sqrt_()
    return total.nan_to_num_()


def are_close(first: Digest, second: Digest, tolerance: float) -> bool:
    """`tolerance` is a share of each tensor's norm."""
    return first[0] == second[0] and all(
        math.dist(one[1:], other[1:]) <= tolerance * max(one[0], other[0]) * math.sqrt(_DIRECTIONS)
        for one, other in zip(first[1], second[1], strict=True)
    )


def camps(values: Mapping[int, T], agree: Callable[[T, T], bool]) -> list[list[int]]:
    """The keys, grouped by their values."""
    found: list[list[int]] = []
    for key, value in values.items():
        if (camp := next((camp for camp in found if agree(values[camp[0]], value)), None)) is None:
            found.append(camp := [])
        camp.append(key)
    return found


def majority(found: Iterable[list[int]], voters: Sequence[Hashable]) -> list[int] | None:
    """The camp that has more than half of the voters. Keys with the same voter count once."""
    votes = [(len({voters[key] for key in camp}), camp) for camp in found]
    return next((camp for count, camp in votes if 2 * count > sum(count for count, _ in votes)), None)


def digest_of_sample(sample: Any) -> Digest:
    exact: list[Any] = []
    floats = []
    for leaf in _parts_of(sample, depth=8):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            exact.append(list(leaf.shape))
            floats.append(leaf.cpu())
        elif isinstance(leaf, Tensor):
            exact.append([list(leaf.shape), hashlib.blake2b(leaf.numpy(force=True).tobytes()).hexdigest()])
        else:
            exact.append(leaf)
    if len(floats) > _MOST_PARTS:
        floats = [torch.cat([one.double().flatten() for one in floats])]
    return Digest(hashed([exact, len(floats)]), [sketch(one).tolist() for one in floats])


def _parts_of(value: Any, depth: int) -> Iterator[Any]:
    if is_dense(value) or isinstance(value, bytes | None):
        yield value
    elif isinstance(value, str | os.PathLike):
        # Each node has the code, and data beside it, in a folder of its own.
        text = os.fspath(value)
        yield text.rpartition("/")[2] if text.startswith("/") else text
    elif isinstance(value, numbers.Real):
        yield int(value) if isinstance(value, numbers.Integral) else torch.tensor(float(value))
    elif hasattr(value, "__array_interface__"):  # Also an image of Pillow's.
        array = np.array(value)
        yield from (
            [torch.from_numpy(array)] if array.dtype.kind in "biuf" else _parts_of(array.tolist(), depth)
        )
    elif depth and dataclasses.is_dataclass(value):
        yield from _parts_of([getattr(value, one.name, None) for one in dataclasses.fields(value)], depth - 1)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts_of(item, depth - 1)


@functools.cache
def _directions(device: torch.device) -> Tensor:
    # NumPy promises never to change RandomState's stream, and checkpoints hold sketches.
    return torch.from_numpy(np.random.RandomState(0).standard_normal((_PERIOD, _DIRECTIONS))).to(device)
