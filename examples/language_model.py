"""Fine-tunes a pretrained Hugging Face language model on paragraphs of text."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from trainer import Source, Task
from trainer.errors import ConfigError

try:
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ModuleNotFoundError:
    raise ConfigError(
        "This example needs transformers. In a checkout: pip install '.[huggingface]'"
    ) from None

PADDING = -100  # The label that cross_entropy leaves out.


class LanguageModel(Task):
    """`text` is a file with blank lines between paragraphs. Default: the reference that comes with Python."""

    def __init__(
        self, pretrained: str = "distilbert/distilgpt2", text: str | None = None, max_tokens: int = 64
    ):
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        # Its input embedding and output layer are one tensor. Checkpoints and resizes keep them so.
        self.model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
        self.max_tokens = max_tokens

        paragraphs = read_paragraphs(text)
        held_out = max(1, len(paragraphs) // 20)
        self.train_data = Source(paragraphs[:-held_out], collate=self.tokenize)
        self.val_data = Source(paragraphs[-held_out:], collate=self.tokenize)

    def tokenize(self, paragraphs):
        batch = self.tokenizer(
            paragraphs, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        return {"tokens": tokens, "mask": mask, "next": tokens.masked_fill(mask == 0, PADDING)[:, 1:]}

    def count(self, batch, source):
        # Every predicted token weighs the same, however the paragraphs fall into micro-batches.
        return (batch["next"] != PADDING).sum()

    def loss(self, batch, source):
        logits = self.model(batch["tokens"], attention_mask=batch["mask"], use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["next"].flatten())

    def summarize(self, columns, source):
        return {"loss": columns["loss"], "perplexity": columns["loss"].exp()}


def read_paragraphs(path: str | None) -> list[str]:
    text = Path(path).read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    # Without repeats, so that no validation paragraph is also trained on.
    paragraphs = list(dict.fromkeys(" ".join(block.split()) for block in re.split(r"\n\s*\n", text)))
    paragraphs = [paragraph for paragraph in paragraphs if paragraph]
    if len(paragraphs) < 2:
        raise ConfigError(f"{path} needs at least two paragraphs, with a blank line between them")
    return paragraphs
