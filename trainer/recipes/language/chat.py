"""Conversations in the tokenizer's chat template, with a loss on what the assistant says."""

import logging
import re
from typing import Any

import jinja2
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.errors import ConfigError
from trainer.recipes.language.sequences import NO_LOSS, checked_tokens

log = logging.getLogger(__name__)

_SHARE_GPT = {"human": "user", "gpt": "assistant"}
_warned: set[int] = set()


class Conversations:
    def __init__(self, tokenizer: Any, column: str, length: int, vocabulary: int) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "args.chat: the tokenizer has no chat template. Name a file in args.chat_template."
            )
        self._tokenizer, self._column, self._length, self._vocabulary = tokenizer, column, length, vocabulary
        self._marks_turns = bool(re.search(r"\{%-?\s*generation\s*-?%\}", str(tokenizer.chat_template)))

    def encode(self, record: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Its tokens and their labels, cut off at the length."""
        messages, tools = self._messages(record), record.get("tools") or None
        try:
            ids, is_said = (self._by_marks if self._marks_turns else self._by_text)(messages, tools)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"The chat template refuses a conversation: {error}") from None
        if len(ids) > self._length and self._length not in _warned:
            _warned.add(self._length)
            log.warning(
                "Conversations are cut off at args.length (%d). One has %d tokens.", self._length, len(ids)
            )
        tokens = torch.tensor(ids[: self._length])
        return tokens, tokens.where(torch.tensor(is_said[: self._length], dtype=torch.bool), NO_LOSS)

    def collate(self, samples: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        tokens, labels = map(list, zip(*samples, strict=True))
        return {
            "input_ids": checked_tokens(pad_sequence(tokens, batch_first=True), self._vocabulary),
            "attention_mask": pad_sequence([torch.ones_like(one) for one in tokens], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
        }

    def prompt(self, text: str) -> list[int]:
        rendered = self._text([{"role": "user", "content": text}], None, add_generation_prompt=True)
        return list(self._tokenizer(rendered, add_special_tokens=False)["input_ids"])

    def _messages(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        turns = record.get(self._column)
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise ConfigError(
                f"'{self._column}' must be a list of messages, in a record that has {', '.join(record)}. "
                "args.column names it."
            )
        # Parquet gives every message the keys that any one has.
        messages = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
        for one in (one for one in messages if "from" in one and "role" not in one):
            one |= {"role": _SHARE_GPT.get(one["from"], one["from"]), "content": one.get("value")}
        if not all(
            "role" in one and (one.get("content") is not None or "tool_calls" in one) for one in messages
        ):
            raise ConfigError("Each message needs a role and a content.")
        if not any(one["role"] == "assistant" for one in messages):
            raise ConfigError(
                "A conversation has no message with the role assistant, and so nothing to learn."
            )
        return [{"content": ""} | one for one in messages]

    def _by_marks(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[int], list[bool]]:
        encoded = self._tokenizer.apply_chat_template(
            messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
        )
        return encoded["input_ids"], encoded["assistant_masks"]

    def _by_text(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[int], list[bool]]:
        whole = self._text(messages, tools)
        turns = [number for number, one in enumerate(messages) if one["role"] == "assistant"]
        spans = [self._span_of(messages[: turn + 1], tools, whole) for turn in turns]
        encoded = self._tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        is_said = [
            any(start < max(high, low + 1) and low < stop for start, stop in spans)
            for low, high in encoded["offset_mapping"]
        ]
        return encoded["input_ids"], is_said

    def _span_of(self, messages: list[dict[str, Any]], tools: Any, whole: str) -> tuple[int, int]:
        """Of the last message in the whole text: what a model would write, up to its end mark."""
        if len(messages) > 1:
            prompt = self._text(messages[:-1], tools, add_generation_prompt=True)
        else:
            prompt = self._text([messages[0] | {"content": "\0"}], tools).partition("\0")[0]
        answered = self._text(messages, tools).rstrip()
        if whole.startswith(prompt):
            if whole.startswith(answered):
                return len(prompt), len(answered)
            # Some templates write the last turn in another way, as with its reasoning.
            if (end := whole.find(self._tokenizer.eos_token, len(prompt))) >= 0:
                return len(prompt), end + len(self._tokenizer.eos_token)
        raise ValueError(
            "its text does not start with that of its earlier turns, so the assistant's part cannot be told. "
            "Mark that with {% generation %} in a copy of the template, and name it in args.chat_template."
        )

    def _text(self, messages: list[dict[str, Any]], tools: Any, **options: bool) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))
