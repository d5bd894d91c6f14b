"""Batches of packed text."""

from typing import Any

import torch
from torch import Tensor

from trainer.errors import ConfigError

NO_LOSS = -100
"""The label that transformers leaves out."""


class Packed:
    def __init__(self, tokenizer: Any, vocabulary: int, *, separate: bool) -> None:
        if separate and tokenizer.eos_token_id is None:
            raise ConfigError("args.separate_documents needs a tokenizer with an eos_token, which ends each.")
        self._tokenizer, self._vocabulary, self._separate = tokenizer, vocabulary, separate

    def collate(self, samples: list[Tensor]) -> dict[str, Tensor]:
        tokens = checked_tokens(torch.stack(samples), self._vocabulary)
        if not self._separate:
            return {"input_ids": tokens, "labels": tokens}
        starts = (tokens == self._tokenizer.eos_token_id).roll(1, dims=1)
        places = torch.arange(tokens.shape[1])
        return {
            "input_ids": tokens,
            "position_ids": places - (places * starts).cummax(dim=1).values,
            # Nothing in sight predicts a document's first token.
            "labels": tokens.masked_fill(starts, NO_LOSS),
        }

    def prompt(self, text: str) -> list[int]:
        return list(self._tokenizer(text)["input_ids"]) or [self._tokenizer.eos_token_id]


def checked_tokens(tokens: Tensor, vocabulary: int) -> Tensor:
    """On a GPU, such a token would end the worker with an assertion that names nothing."""
    if (wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]).numel():
        raise ConfigError(
            f"The data has the token {int(wrong[0])}, but the model knows {vocabulary}. Check args.tokenizer "
            "and, for .bin files, args.token_dtype."
        )
    return tokens
