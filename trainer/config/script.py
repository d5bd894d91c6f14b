"""A spec that names a `script` in place of a task, and so has none of the trainer's own keys."""

import itertools
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from trainer.config.credentials import is_secret_argument

TASK_KEYS = ("task", "args", "train", "validation", "checkpoint", "logging")
"""Top-level keys that mean nothing to a script."""
_STAND_INS = {"task": "script:Unused", "train": {"duration": "1 step", "batch_size": 1}}


def with_stand_ins(values: Mapping[str, Any]) -> dict[str, Any]:
    """Fills the keys that a script does without, so that they are not optional for all other code."""
    return {**_STAND_INS, **values} if values.get("script") is not None else dict(values)


def script_words(script: Any) -> Any:
    if not isinstance(script, str):
        return script
    try:
        return shlex.split(script)
    except ValueError:
        raise ValueError("has an unclosed quote; close it, or write a list of arguments") from None


def _check_script(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not words[0].endswith(".py") or any("\0" in word for word in words):
        raise ValueError("must be a .py file and its arguments, without `python` or `torchrun` before it")
    for word, following in itertools.pairwise([*words[1:], ""]):
        name, equals, value = word.partition("=")
        if not equals:
            name, value = (word, following) if word[:1] == "-" and following[:1] != "-" else ("", word)
        if is_secret_argument("", word) or is_secret_argument(name.lstrip("-"), value):
            raise ValueError("seems to hold a secret, and is stored with the run; pass that under `env`")
    return words


Script = Annotated[
    tuple[str, ...],
    BeforeValidator(script_words, json_schema_input_type=str | list[str]),
    AfterValidator(_check_script),
]
