"""Where a stored state's tensors go as their pieces are read, so that no more is held than is wanted."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.tensors import shards
from trainer.tensors.codec import references, unflatten
from trainer.tensors.stored import Stored

Cut = Callable[[Sequence[str], torch.Size], range | None]
"""Gets a tensor's paths in the state and its shape. Gives the rows to keep, or None for all of it."""
_OF_OPTIMIZERS = ("optimizer/", "optimizer_rest/", "other_optimizers/")
_LEAST_SPOOLED = 2**20


class Room:
    """New host memory. Rows that a `cut` asks for beyond a tensor's end are zeros."""

    def __init__(self, cut: Cut = lambda *_: None, *, weights_only: bool = False) -> None:
        self._cut, self._weights_only = cut, weights_only
        self._expect(())

    def join(self, buffers: Iterable[Tensor]) -> Any:
        """The state in these shards, of which the first has the skeleton. No buffer is kept."""
        skeleton = None
        for contents in map(shards.read, buffers):
            if contents.skeleton is not None:
                self._expect(references(skeleton := contents.skeleton))
            for name, view in contents.tensors.items():
                self._put(name, view, *contents.rows.get(name, ()))
        state = unflatten(skeleton, self._tensors)
        self._expect(())
        return state

    def take(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A model's weights from elsewhere than a checkpoint."""
        self._expect((f"model/{name}", name) for name in weights)
        for name, value in weights.items():
            if isinstance(value, Stored) or (isinstance(value, Tensor) and value.layout == torch.strided):
                self._put(name, value)
        return {**weights, **self._tensors}

    def _expect(self, paths: Iterable[tuple[str, str]]) -> None:
        self._paths = collections.defaultdict[str, list[str]](list)
        self._tensors: dict[str, Tensor] = {}
        for path, name in paths:
            self._paths[name].append(path)

    def _put(self, name: str, piece: Tensor | Stored, start: int = 0, rows: int | None = None) -> None:
        """`piece` may be the part from `start` on of a tensor with that many `rows`."""
        paths, shape = (
            self._paths[name],
            torch.Size(piece.shape if rows is None else [rows, *piece.shape[1:]]),
        )
        if self._weights_only and paths and all(path.startswith(_OF_OPTIMIZERS) for path in paths):
            self._tensors[name] = torch.empty(shape, dtype=piece.dtype, device="meta")
            return
        kept = self._cut(paths, shape)
        if name not in self._tensors:
            size = shape if kept is None else [len(kept), *shape[1:]]
            self._tensors[name] = self.allocate(name, torch.empty(size, dtype=piece.dtype, device="meta"))
            if kept is not None:
                self._tensors[name][max(0, shape[0] - kept.start) :] = 0
        if not shape:
            self._tensors[name].copy_(piece[...])
            return
        kept = range(shape[0]) if kept is None else kept
        first, last = max(start, kept.start), min(start + piece.shape[0], kept.stop)
        if first < last:
            self.fill(name, first - kept.start, piece[first - start : last - start])

    def allocate(self, name: str, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu")

    def fill(self, name: str, row: int, rows: Tensor) -> None:
        self._tensors[name][row : row + len(rows)] = rows


class Spool(Room):
    """Files in a folder, mapped into memory, for a state that may be larger than this machine's."""

    def __init__(self, folder: Path, *, weights_only: bool = False) -> None:
        super().__init__(weights_only=weights_only)
        self._folder, self._files = folder, dict[str, Path]()

    def allocate(self, name: str, like: Tensor) -> Tensor:
        if like.nbytes < _LEAST_SPOOLED:
            return super().allocate(name, like)
        path = self._files.setdefault(name, self._folder / str(len(self._files)))
        return torch.from_file(str(path), shared=True, size=like.numel(), dtype=like.dtype).view(like.shape)

    def fill(self, name: str, row: int, rows: Tensor) -> None:
        """Not through the mapping, whose pages would stay resident, and where a full disk is a signal."""
        if name not in self._files:
            return super().fill(name, row, rows)
        with self._files[name].open("r+b") as file:
            file.seek(row * rows[0].nbytes)
            file.write(shards.as_bytes(rows.reshape(-1).view(torch.uint8)))
        return None
