"""What is wrong with a spec, in the words the user reads."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainer.config.credentials import is_secret_variable
from trainer.config.section import Inside, Keys, as_section, expected_at

_WANTED = {
    "int": "a whole number, such as 8",
    "float": "a number, such as 0.1 or 1e-4",
    "finite": "a finite number, such as 0.1 or 1e-4",
    "bool": "true or false",
    "string": "text",
    "dict": "a group of `key: value` pairs",
    "model": "a group of `key: value` pairs",
    "tuple": "a list, such as [a, b]",
    "list": "a list, such as [a, b]",
}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_OTHER_NAMES = {
    "learning_rate": "lr",
    "epochs": "duration",
    "max_epochs": "duration",
    "steps": "duration",
    "max_steps": "duration",
    "scheduler": "schedule",
    "num_workers": "loader_workers",
    "environment": "env",
}
"""What other trainers call our keys."""
_MAY_HOLD_SECRETS = {"env", "args", "storage", "s3", "setup", "script", "notify"}


@dataclass(frozen=True)
class Problem:
    keys: Keys
    cause: str
    got: object = None

    def __str__(self) -> str:
        if not self.keys:
            return self.cause
        got = f" (got {_describe(self.keys, self.got)})" if self.got is not None else ""
        return f"{dotted(self.keys)}{got}: {self.cause}"


def dotted(keys: Keys) -> str:
    """Leaves out what follows `=`, `:` or a space in a key: that may be a mistyped pair's secret value."""
    names = (re.sub(r"(?s)([=: ]).+", r"\1...", str(key))[:60] for key in keys)
    return ".".join(name if name.isprintable() and name else repr(name) for name in names)


def may_show(keys: Keys, value: str) -> bool:
    if any(key in _MAY_HOLD_SECRETS or is_secret_variable(str(key)) for key in keys):
        return False
    return len(value) <= 60 and value.isprintable() and not re.search(r"[@={]|: ", value)


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    match = closest(word, choices)
    return f"did you mean {match!r}?" if match else otherwise


def explain(error: ValidationError, model: type[BaseModel], also_known: Iterable[str] = ()) -> list[Problem]:
    """`also_known` are top-level keys that a typo may have aimed at, beside the model's own."""
    problems: list[Problem] = []
    misspelt: set[Keys] = set()
    for detail in error.errors():
        keys = detail["loc"]
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            section = as_section(expected_at(model, keys[:-1]))
            known = [*(section.model_fields if section else ()), *(also_known if len(keys) == 1 else ())]
            meant, advice = _meant_by(keys, known, model)
            misspelt.add(meant)
            problems.append(Problem(keys, f"unknown key; {advice}"))
        else:
            problems.extend(_explain_value(detail, expected_at(model, keys), model))
    # A misspelt key is one mistake, not an unknown key and a missing one.
    return [p for p in problems if not (p.keys in misspelt and p.cause.startswith("is missing"))]


def _meant_by(keys: Keys, known: list[str], model: type[BaseModel]) -> tuple[Keys, str]:
    typed = str(keys[-1])
    if ":" in typed or "=" in typed:
        return (), "write `key: value`, with a space after the colon"
    if "." in typed:
        return (), "dots are for --set; in a file, indent each key under the one before"
    word = _OTHER_NAMES.get(typed, typed)
    match = closest(word, known, cutoff=0.8)
    homes = [home for home in all_keys(model) if home[-1] == word]
    if homes and not match:
        home = max(homes, key=lambda home: home[: len(keys) - 1] == keys[:-1])
        return home, f"did you mean {dotted(home)!r}{'' if len(home) > 1 else ', at the top level'}?"
    if match := match or closest(word, known):
        return (*keys[:-1], match), f"did you mean {match!r}?"
    return (), f"the keys here are {', '.join(known)}"


def all_keys(model: type[BaseModel]) -> Iterator[Keys]:
    for name in model.model_fields:
        yield (name,)
        if section := as_section(expected_at(model, [name])):
            yield from ((name, *keys) for keys in all_keys(section))


def _explain_value(detail: ErrorDetails, expected: Any, model: type[BaseModel]) -> Iterator[Problem]:
    keys, kind, got, context = detail["loc"], detail["type"], detail["input"], detail.get("ctx", {})
    error = context.get("error")
    if isinstance(error, Inside):
        yield from (Problem((*keys, *below), cause) for below, cause in error.causes.items())
    elif kind == "missing":
        yield Problem(keys, f"is missing; add it{_how_to_add(keys, model)}")
    elif got is None:
        yield Problem(keys, f"has no value; give it one{_how_to_add(keys, model)}")
    elif kind == "value_error":
        yield Problem(keys, str(error), None if isinstance(got, Mapping | list | tuple | bool) else got)
    elif kind == "literal_error":
        choices = [str(choice) for choice in get_args(expected)] if get_origin(expected) else []
        match = closest(str(got), choices)
        advice = f"; did you mean {match!r}?" if match else ""
        yield Problem(keys, f"must be {context['expected']}{advice}", got)
    elif bound := next((name for name in _BOUNDS if name in context), None):
        limit = context[bound]
        yield Problem(keys, f"must be {_BOUNDS[bound]} {int(limit) if limit % 1 == 0 else limit}", got)
    elif wanted := _WANTED.get(kind.partition("_")[0] if "type" in kind or not context else ""):
        yield Problem(keys, f"must be {wanted}", got)
    else:
        yield Problem(keys, detail["msg"][:1].lower() + detail["msg"][1:], got)


def _how_to_add(keys: Keys, model: type[BaseModel]) -> str:
    if section := as_section(expected_at(model, keys)):
        required = [name for name, field in section.model_fields.items() if field.is_required()]
        return f", with {' and '.join(required)}" if required else ""
    parent = as_section(expected_at(model, keys[:-1]))
    field = parent.model_fields.get(str(keys[-1])) if parent and keys else None
    return f". {field.description}" if field and field.description else ""


def _describe(keys: Keys, value: object) -> str:
    if isinstance(value, Mapping):
        return "a group of keys"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return repr(value) if may_show(keys, value) else "text"
    if isinstance(value, int | float):
        return repr(value) if may_show(keys, "") and not abs(value) > 1e30 else "a number"
    return f"a {type(value).__name__}"
