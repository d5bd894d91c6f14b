"""`trainer.Tokens`."""

import os
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError, extra
from trainer.streaming.files.listing import kind_of, list_files
from trainer.streaming.formats.arrays import Array, describe
from trainer.streaming.formats.records import RECORD_KINDS
from trainer.streaming.preparation.index import RecordIndex, TokenIndex, survey
from trainer.streaming.preparation.tokenizing import tokenized
from trainer.streaming.stream import Pattern, Stream


class Tokens(Stream):
    """Packed sequences of `length` tokens, each a tensor of int64.

    They come from a `column` of the files that `Shards` reads, or from ready `.bin` and `.npy` files. The
    `tokenizer` is one of transformers, its name, or a function from text to numbers. `dtype` is that of
    `.bin` files. Default: uint16, or uint32 if the tokenizer needs it.
    """

    def __init__(
        self,
        pattern: Pattern,
        length: int,
        tokenizer: Any = None,
        column: str = "text",
        *,
        dtype: str | None = None,
        full_shuffle: bool = False,
    ) -> None:
        super().__init__(pattern, full_shuffle)
        if not isinstance(length, int) or length < 1:
            raise ConfigError(f"The length of Tokens must be a whole number from 1 up, not {length!r}.")
        if isinstance(tokenizer, str | os.PathLike):
            with extra("huggingface"):
                from transformers import AutoTokenizer
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        self.length, self.tokenizer, self.column = length, tokenizer, column
        is_large = hasattr(tokenizer, "__len__") and len(tokenizer) > 2**16
        self._dtype = np.dtype(dtype or ("uint32" if is_large else "uint16"))
        if self._dtype.kind not in "iu":
            raise ConfigError(
                f"The dtype of Tokens must be one of whole numbers, such as uint32, not {dtype}."
            )

    def _build_index(self) -> TokenIndex:
        listing = list_files(self.patterns, (*RECORD_KINDS, "tokens"))
        ready = [file for file in listing.files if kind_of(file) == "tokens"]
        if not ready:
            arrays, checksums = tokenized(RecordIndex(listing, (self.column,)), self.tokenizer, self.column)
        elif ready == listing.files:
            facts = survey(ready, describe, self._dtype.str)
            arrays = [Array(file, *fields[:-1]) for file, fields in zip(ready, facts, strict=True)]
            checksums = [fields[-1] for fields in facts]
        else:
            raise ConfigError(f"{self} names both documents and ready tokens, such as {ready[0].url}.")
        if (count := sum(array.tokens for array in arrays)) < self.length:
            raise ConfigError(f"{self} has {count} tokens, too few for one sequence of {self.length}.")
        return TokenIndex(listing, arrays, checksums, self.length)

    def _finish(self, stored: list[Any], places: list[tuple[int, int]]) -> list[Tensor]:
        dtype = cast(TokenIndex, self._content.index).dtype
        return [torch.from_numpy(np.frombuffer(data, dtype).astype(np.int64)) for data in stored]
