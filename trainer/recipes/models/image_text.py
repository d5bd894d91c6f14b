"""One transformer for captions, answers and retrieval."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.recipes.data.vocabulary import END, PAD, START, UNKNOWN
from trainer.recipes.models.transformer import Stack, ViT

Batch = Mapping[str, Any]
Encoded = tuple[Tensor, Tensor]
"""Tokens of (batch, length, width), and which of them are padding."""


class ImageTextTransformer(nn.Module):
    """`backbone` reads each frame, `text_encoder` reads questions and queries, and `decoder` writes.

    Each kind of dataset has heads of its own, which the other kinds leave without a gradient.
    """

    def __init__(
        self,
        vocabulary_size: int,
        image_size: int = 224,
        patch_size: int = 16,
        frames: int = 1,
        max_words: int = 32,
        width: int = 512,
        depth: int = 12,
        text_depth: int = 6,
        heads: int = 8,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.max_words = max_words
        self.backbone = ViT(image_size, patch_size, 3, width, depth, heads, dropout)
        self.frame_positions = nn.Parameter(0.02 * torch.randn(frames, 1, width))
        self.word_embedding = nn.Embedding(vocabulary_size, width)
        self.word_positions = nn.Parameter(torch.randn(max_words + 1, width))
        self.text_encoder = Stack(width, text_depth, heads, dropout)
        self.decoder = Stack(width, text_depth, heads, dropout, cross=True)
        self.caption_head = nn.Linear(width, vocabulary_size)
        self.answer_head = nn.Linear(width, vocabulary_size)
        self.keyword_head = nn.Linear(width, vocabulary_size)
        self.image_head = nn.Linear(width, width)
        self.text_head = nn.Linear(width, width)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, batch: Batch, kind: str) -> dict[str, Tensor]:
        """Logits of `next_words` and `keywords` for what it writes, and `similarity` for what it matches."""
        seen = self._see(batch)
        outputs = {}
        if kind != "retrieval":
            start = torch.full_like(batch["text"][:, :1], START)
            written = torch.cat([start, batch["text"][:, :-1]], 1)
            outputs["next_words"] = self._head(kind)(self._writer(seen, batch, kind)(written))
            outputs["keywords"] = self.keyword_head(_pool(seen))
        if kind in ("retrieval", "pretrain"):
            outputs["similarity"] = self.similarity(
                self._embed(self.image_head, seen), self.embed_texts(batch["text"])
            )
        return outputs

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        """The logit of each pair of an image's and a text's vector."""
        return (images @ texts.T).float() * self.log_sharpness.exp().clamp(max=100)

    def embed_images(self, batch: Batch) -> Tensor:
        """A unit vector per sample, in the space of `embed_texts`."""
        return self._embed(self.image_head, self._see(batch))

    def embed_texts(self, tokens: Tensor) -> Tensor:
        return self._embed(self.text_head, self._read(tokens))

    def generate(self, batch: Batch, kind: str) -> Tensor:
        """The tokens of a caption or an answer, taking the likeliest word each time."""
        write = self._writer(self._see(batch), batch, kind)
        written = torch.full((len(batch["frames"]), 1), START, device=batch["frames"].device)
        for _ in range(self.max_words):
            logits = self._head(kind)(write(written)[:, -1])
            logits[:, [PAD, START, UNKNOWN]] = -torch.inf
            written = torch.cat([written, logits.argmax(1, keepdim=True)], 1)
            if (written == END).any(1).all():
                break
        return written[:, 1:]

    def _see(self, batch: Batch) -> Encoded:
        frames, padding = batch["frames"], batch["frame_padding"]
        tokens = self.backbone(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        tokens = tokens + self.frame_positions[: frames.shape[1]]
        return tokens.flatten(1, 2), padding.repeat_interleave(tokens.shape[2], 1)

    def _read(self, tokens: Tensor) -> Encoded:
        padding = tokens == PAD
        return self.text_encoder(self._embed_words(tokens), src_key_padding_mask=padding), padding

    def _writer(self, seen: Encoded, batch: Batch, kind: str) -> Callable[[Tensor], Tensor]:
        """A function from the words so far to the decoder's state after each."""
        (memory, padding), topic = seen, seen[0].new_zeros(())
        if kind == "qa":
            question = self._read(batch["question"])
            memory, padding = (torch.cat(parts, 1) for parts in zip(seen, question, strict=True))
            # Added to the decoder's input, so that its first look at the image depends on the question.
            topic = _pool(question)[:, None]

        def write(written: Tensor) -> Tensor:
            length = written.shape[1]
            future = torch.ones(length, length, dtype=torch.bool, device=written.device).triu(1)
            states: Tensor = self.decoder(
                self._embed_words(written) + topic,
                memory=memory,
                memory_key_padding_mask=padding,
                tgt_mask=future,
                tgt_is_causal=True,
            )
            return states

        return write

    def _embed_words(self, tokens: Tensor) -> Tensor:
        words: Tensor = self.word_embedding(tokens)
        return words + self.word_positions[: tokens.shape[1]]

    def _head(self, kind: str) -> nn.Linear:
        return self.answer_head if kind == "qa" else self.caption_head

    @staticmethod
    def _embed(head: nn.Linear, encoded: Encoded) -> Tensor:
        return F.normalize(head(_pool(encoded)).float(), dim=1)


def _pool(encoded: Encoded) -> Tensor:
    tokens, padding = encoded
    return tokens.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True)
