"""Turns text into word numbers and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.errors import ConfigError
from trainer.recipes.metrics.text import words
from trainer.text import decode

PAD, START, END, UNKNOWN = range(4)
_SPECIAL = ["<pad>", "<start>", "<end>", "<unknown>"]


class Vocabulary:
    def __init__(self, known: Sequence[str]) -> None:
        self.words = [*_SPECIAL, *known]
        self._numbers = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def from_texts(cls, texts: Iterable[str], size: int) -> Self:
        """The commonest words, whatever the order of the texts."""
        counts = Counter(word for text in texts for word in words(text))
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[:size])

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """One word a line, as `as_text` gives them."""
        try:
            listed = decode(path.read_bytes()).split()
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"The vocabulary {path.absolute()} cannot be read: {error}") from None
        return cls([word for word in listed if word not in _SPECIAL])

    def __len__(self) -> int:
        return len(self.words)

    def as_text(self) -> str:
        return "\n".join(self.words) + "\n"

    def encode(self, texts: Sequence[str], max_words: int) -> Tensor:
        """A padded batch. Each row ends with `END`."""
        rows = [[self._numbers.get(word, UNKNOWN) for word in words(text)[:max_words]] for text in texts]
        return pad_sequence([torch.tensor([*row, END]) for row in rows], batch_first=True, padding_value=PAD)

    def decode(self, tokens: Tensor) -> list[str]:
        rows = ([*row, END] for row in tokens.tolist())
        return [" ".join(self.words[number] for number in row[: row.index(END)]) for row in rows]
