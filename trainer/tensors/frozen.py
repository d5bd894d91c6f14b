"""Weights that have never changed, which need be stored only once and sent only to those who lack them.

Being frozen does not prove that, since a hook may write into any tensor. So they are cut into pieces, each
known by a signature of its content, and a piece counts only for as long as its signature holds.
"""

import hashlib
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.tensors import shards
from trainer.tensors.digests import as_words

Pieces = dict[str, list[str]]
"""The names of each piece's tensors, by its signature."""
LEAST_BYTES = 2**20
_ROW_WORDS = 4093


def cut(tensors: Mapping[str, Tensor]) -> Pieces:
    """Each module by itself, so that a moving average does not spoil a piece of its neighbour."""
    pieces: Pieces = {}
    for _, names in itertools.groupby(tensors, lambda name: name.rpartition("/")[0]):
        module = {name: tensors[name] for name in names}
        if sum(tensor.nbytes for tensor in module.values()) >= LEAST_BYTES:
            pieces |= {signature(some): list(some) for some in shards.grouped(module, shards.LARGEST_SHARD)}
    return pieces


def unchanged(pieces: Pieces, tensors: Mapping[str, Tensor]) -> Pieces:
    return {
        known: names
        for known, names in pieces.items()
        if signature({name: tensors[name] for name in names if name in tensors}) == known
    }


def signature(tensors: Mapping[str, Tensor]) -> str:
    """Of the sums of rows and of columns, which a device finds at its memory's speed. It is stored format.

    Unlike a plain sum, it also changes when values trade places.
    """
    digest = hashlib.blake2b(digest_size=16)
    for name, tensor in sorted(tensors.items()):
        words, rest = as_words(tensor, _ROW_WORDS)
        digest.update(repr((name, str(tensor.dtype), tuple(tensor.shape))).encode())
        if len(rows := words.view(-1, _ROW_WORDS)):
            digest.update(torch.cat([rows.sum(0), rows.sum(1)]).cpu().numpy().data)
        digest.update(rest.cpu().numpy().data)
    return digest.hexdigest()
