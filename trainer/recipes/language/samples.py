"""Real text for the examples, written from Python's own documentation into the user's cache."""

import importlib
import inspect
import json
import platform
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from trainer.errors import ConfigError
from trainer.recipes.files.cache import cached_folder

_PREFIX = "sample:"
_MODULES = "ast base64 calendar cmath codecs heapq inspect itertools math operator os shutil statistics time"


def located(files: str | list[str]) -> list[str]:
    """With a path in place of each `sample:` name."""
    patterns = [files] if isinstance(files, str) else files
    return [_sample(one.removeprefix(_PREFIX)) if one.startswith(_PREFIX) else one for one in patterns]


def _sample(name: str) -> str:
    if name not in _RECORDS:
        raise ConfigError(f"{_PREFIX}{name}: the samples of text are {', '.join(_RECORDS)}")

    def write(folder: Path) -> None:
        (folder / "records.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in _RECORDS[name]()))

    return str(cached_folder(f"sample-{name}-{platform.python_version()}", write))


def _reference() -> Iterable[dict[str, Any]]:
    """Without the paragraphs that topics share, so that none is both held out and trained on."""
    seen: set[str] = set()
    for topic in topics.values():
        paragraphs = [one for one in dict.fromkeys(topic.split("\n\n")) if one not in seen]
        seen.update(paragraphs)
        yield {"text": "\n\n".join(paragraphs)}


def _questions() -> Iterable[dict[str, Any]]:
    for module in map(importlib.import_module, _MODULES.split()):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            if not name.startswith("_") and (answer := (inspect.getdoc(function) or "").split("\n\n")[0]):
                turns = {
                    "user": f"What does {module.__name__}.{name} do?",
                    "assistant": " ".join(answer.split()),
                }
                yield {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


_RECORDS = {"python-reference": _reference, "python-questions": _questions}
