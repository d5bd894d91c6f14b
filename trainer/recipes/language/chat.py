"""Conversations in the tokenizer's chat template, with a loss on what the assistant says."""

import logging
import re
from datetime import datetime
from typing import Any

import jinja2
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.errors import ConfigError
from trainer.recipes.language.sequences import NO_LOSS, checked_tokens
from trainer.streaming.files.listing import name_of
from trainer.streaming.shards import Shards
from trainer.streaming.stream import Pattern

log = logging.getLogger(__name__)

_SHARE_GPT = {"human": "user", "gpt": "assistant"}
_DATE = "".join(
    f"|replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in (*"aAbBdeFHImMpSyY", "-d", "-m")
)
_FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form" + _DATE + " }}{% endmacro %}"
"""For templates that write the date, since a sample may not depend on when it is read."""
_MOST_EMPTY_AT_FIRST = 16
_warned: set[str] = set()


class Conversations:
    def __init__(self, tokenizer: Any, column: str, length: int, vocabulary: int) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "args.chat: the tokenizer has no chat template. Name a file in args.chat_template."
            )
        self._tokenizer, self._column, self._length, self._vocabulary = tokenizer, column, length, vocabulary
        self._marks_turns = bool(re.search(r"\{%-?\s*generation\s*-?%\}", str(tokenizer.chat_template)))
        self._empty_at_first: int | None = 0

    @property
    def name(self) -> str:
        """Of all that decides a conversation's tokens."""
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return name_of(self._tokenizer.chat_template, vocabulary, self._column, self._length)

    def encode(self, record: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Its tokens and their labels, cut off at the length."""
        messages, tools = self._messages(record), record.get("tools") or None
        try:
            ids, is_said = (self._by_marks if self._marks_turns else self._by_text)(messages, tools)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"The chat template refuses a conversation: {error}") from None
        self._note_cut(len(ids), is_empty=not any(is_said[1 : self._length]))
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

    def _note_cut(self, tokens: int, *, is_empty: bool) -> None:
        words = f"Conversations are cut off at args.length ({self._length})"
        words += ", some before any answer, so that they teach nothing" * is_empty
        if not is_empty:
            self._empty_at_first = None
        elif self._empty_at_first is not None:
            self._empty_at_first += 1
            if self._empty_at_first >= _MOST_EMPTY_AT_FIRST:
                raise ConfigError(f"No conversation has an answer within args.length ({self._length}).")
        if tokens > self._length and words not in _warned:
            _warned.add(words)
            log.warning("%s. One has %d tokens.", words, tokens)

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
        encoded = self._apply(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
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
        end = self._tokenizer.eos_token or ""
        if whole.startswith(prompt):
            # Some templates put an end mark after the last turn alone.
            for text in (answered, answered.removesuffix(end).rstrip()):
                if whole.startswith(text) and len(text) > len(prompt):
                    return len(prompt), len(text)
            # Others write more at its start, such as its reasoning.
            said = whole[len(prompt) :].partition(end)[0] + end if end else ""
            if said and answered.endswith(said):
                return len(prompt), len(prompt) + len(said)
        raise ValueError(
            "its text does not start with that of its earlier turns, so the assistant's part cannot be told. "
            "Mark that with {% generation %} in a copy of the template, and name it in args.chat_template."
        )

    def _text(self, messages: list[dict[str, Any]], tools: Any, **options: bool) -> str:
        return str(self._apply(messages, tools, tokenize=False, **options))

    def _apply(self, messages: list[dict[str, Any]], tools: Any, **options: bool) -> Any:
        template = self._tokenizer.get_chat_template(tools=tools)
        template = _FIXED_CLOCK * ("strftime_now" in template) + template
        return self._tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)


class Chats(Shards):
    """A resume notices when they are written in another way."""

    def __init__(self, pattern: Pattern, conversations: Conversations) -> None:
        super().__init__(pattern, conversations.encode)
        self._encoding = conversations.name
