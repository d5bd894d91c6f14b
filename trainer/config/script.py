"""A spec that names a `script` in place of a task, and so has none of the trainer's own keys."""

import itertools
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator

from trainer.config.credentials import is_secret_argument
from trainer.config.model import Config, RunConfig
from trainer.config.tasks import is_dotted_name

TASK_KEYS = tuple(key for key in Config.model_fields if key not in RunConfig.model_fields)
"""Top-level keys that mean nothing to a script."""


def script_words(script: Any) -> Any:
    if not isinstance(script, str):
        return script
    try:
        return shlex.split(script)
    except ValueError:
        raise ValueError("has an unclosed quote; close it, or write a list of arguments") from None


def _check_script(words: tuple[str, ...]) -> tuple[str, ...]:
    is_module = words[:1] == ("-m",) and words[1:] and is_dotted_name(words[1])
    if not (is_module or (words and words[0].endswith(".py"))) or any("\0" in word for word in words):
        raise ValueError(
            "must be a .py file and its arguments, without `python` or `torchrun` before it; "
            "for a module, write -m package.train"
        )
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


class ScriptConfig(RunConfig):
    """A run of a user's own script under torchrun."""

    script: tuple[str, ...]
    """Checked when the spec is read. On a node it may name the target of a link, whatever that is called."""

    @property
    def entry_file(self) -> Path | None:
        return None if self.entry_module else Path(self.script[0])

    @property
    def entry_module(self) -> str | None:
        return self.script[1] if self.script[0] == "-m" else None

    @property
    def initial_weights(self) -> None:
        """A script loads its own."""

    def command(self, python: str) -> list[str]:
        """Without -P, a module would be looked for in the working directory before the frozen code."""
        return [python, "-uP" if self.entry_module else "-u", *self.script]

    def with_entry(self, file: Path) -> Self:
        return self.model_copy(update={"script": (str(file), *self.script[1:])})


def stored_config(stored: Mapping[str, Any]) -> Config | ScriptConfig:
    """The keys of a stored spec that a node reads."""
    kind = ScriptConfig if stored.get("script") else Config
    return kind.model_validate({key: value for key, value in stored.items() if key in kind.model_fields})
