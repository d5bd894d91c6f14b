"""`task: language-model`: pre-trains or fine-tunes any causal model of Hugging Face."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from trainer.errors import ConfigError
from trainer.process.loading import SHARDS_BEING_BUILT_FOR
from trainer.recipes.arguments import checked
from trainer.recipes.language.chat import Chats, Conversations
from trainer.recipes.language.models import Lora, load_model, load_tokenizer, refuse_attention_across
from trainer.recipes.language.samples import located
from trainer.recipes.language.sequences import NO_LOSS, Packed
from trainer.streaming.stream import Stream
from trainer.streaming.tokens import Tokens
from trainer.task import DEFAULT_SOURCE, Source, Task

Files = str | list[str]
_PREVIEWS, _PROMPT_TOKENS = 3, 16


class LanguageModel(Task):
    """Every predicted token weighs the same, however the samples fall into micro-batches."""

    model: Any

    @checked
    def __init__(
        self,
        model: str,
        train: Files | dict[str, Files],
        val: Annotated[float, Field(gt=0, lt=1, strict=True)] | Files | dict[str, Files] | None = None,
        mixture: dict[str, Annotated[float, Field(ge=0)]] | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        tokenizer: str | None = None,
        length: Annotated[int, Field(ge=2)] = 1024,
        column: str | None = None,
        token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None,
        separate_documents: bool = False,
        chat: bool = False,
        chat_template: Path | None = None,
        lora: PositiveInt | Lora | None = None,
        activation_checkpointing: bool = False,
        prompts: list[str] | None = None,
        preview_tokens: NonNegativeInt = 48,
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer or model, chat_template)
        adapter = Lora(r=lora) if isinstance(lora, int) else lora
        # A subclass's own `__init__` may go on to change the weights, and so must find them there.
        shards = SHARDS_BEING_BUILT_FOR.get() if type(self).__init__ is LanguageModel.__init__ else None
        self.model = load_model(model, config or {}, adapter, pretrained=pretrained, shards=shards)
        if activation_checkpointing:
            if not self.model.supports_gradient_checkpointing:
                raise ConfigError(f"args.activation_checkpointing: transformers has none for {model}.")
            # transformers has renamed it, and drops the old name in version 6.
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            (enable or self.model.gradient_checkpointing_enable)({"use_reentrant": False})
        self.prompts, self.preview_tokens = prompts, preview_tokens

        self.positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0) or 2**62
        if length > self.positions:
            raise ConfigError(f"args.length is {length}, but {model} has only {self.positions} positions.")
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        self.format: Conversations | Packed
        if chat:
            if separate_documents:
                raise ConfigError(
                    "args.separate_documents is for packed text. Conversations are always apart."
                )
            self.format = Conversations(self.tokenizer, column or "messages", length, vocabulary)
        else:
            self.format = Packed(self.tokenizer, vocabulary, separate=separate_documents)
            if separate_documents:
                refuse_attention_across(self.model)

        def stream(files: Files) -> Stream:
            if isinstance(self.format, Conversations):
                return Chats(located(files), self.format)
            return Tokens(located(files), length, self.tokenizer, column or "text", dtype=token_dtype)

        training = {name: stream(files) for name, files in _by_name(train).items()}
        held_out: dict[str, Stream] = {}
        if isinstance(val, float):
            for name, whole in training.items():
                training[name], held_out[name] = whole.split(val)
        elif val:
            held_out = {name: stream(files) for name, files in _by_name(val).items()}
        if mixture and mixture.keys() != training.keys():
            raise ConfigError(
                f"args.mixture needs a weight for each name of args.train: {', '.join(training)}."
            )
        collate = self.format.collate
        self.train_data = {
            name: Source(one, (mixture or {}).get(name, 1), collate) for name, one in training.items()
        }
        self.val_data = {name: Source(one, collate=collate) for name, one in held_out.items()} or None

    def count(self, batch: dict[str, Tensor], source: str) -> Tensor:
        return (batch["labels"][:, 1:] != NO_LOSS).sum()

    def loss(self, batch: dict[str, Tensor], source: str) -> Any:
        return self.model(**batch, use_cache=False).loss

    def summarize(self, columns: dict[str, Any], source: str) -> dict[str, Any]:
        return {"loss": columns["loss"], "perplexity": columns["loss"].exp()}

    def preview(self, batch: dict[str, Tensor], source: str) -> dict[str, str]:
        if not self.preview_tokens:
            return {}
        if self.prompts:
            starts = [torch.tensor(self.format.prompt(text), device=self.device) for text in self.prompts]
        else:
            rows = zip(batch["input_ids"][:_PREVIEWS], batch["labels"], strict=False)
            starts = [ids[: self._length_of_prompt(labels)] for ids, labels in rows]
        return {"samples.txt": "\n\n========\n\n".join(map(self._continued, starts)) + "\n"}

    def _length_of_prompt(self, labels: Tensor) -> int:
        if isinstance(self.format, Conversations):
            return max(1, int((labels != NO_LOSS).int().argmax()))
        return min(_PROMPT_TOKENS, len(labels) // 2)

    def _continued(self, start: Tensor) -> str:
        """Greedily, so that previews differ only as the model does."""
        start = start[None, -self.positions // 2 :]
        ends = self.tokenizer.eos_token_id
        whole = self.model.generate(
            input_ids=start,
            attention_mask=torch.ones_like(start),
            max_new_tokens=min(self.preview_tokens, self.positions // 2),
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends,
        )
        prompt, written = map(self.tokenizer.decode, (start[0], whole[0, start.shape[1] :]))
        return f"{prompt}\n-------- generated:\n{written}"


def _by_name(files: Files | dict[str, Files]) -> dict[str, Files]:
    return files if isinstance(files, dict) else {DEFAULT_SOURCE: files}
