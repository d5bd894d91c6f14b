"""A run's settings by their dotted keys, and how those of several runs differ."""

import functools
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.spec.model import Spec
from trainer.config.reading.reader import LAUNCHER_KEYS
from trainer.config.script import TASK_KEYS
from trainer.config.section import flattened
from trainer.run.folder import Submission

Settings = dict[str, Any]

_OF_THE_RESULT = ("task", "script", "args", "env", "train", "validation")
_OF_THE_SPEED = ("allow_new_data", "micro_batch_size", "loader_workers", "threads", "balance")
_MOST_IN_WORDS = 5


def settings_of(submission: Submission) -> Settings:
    """Keys that are newer than the run, or that `fit` does not store, have their defaults."""
    stored = submission.record.spec | submission.config.stored()
    settings = _comparable(stored, home_of(submission))
    return settings | {key: value for key, value in _launcher_defaults().items() if key not in settings}


def home_of(submission: Submission) -> Path:
    """The folder of the spec that its code came with. It may be gone, and its `workdir` another."""
    record = submission.record
    return Path(record.code.home if record.code else record.workdir)


def differing(runs: Sequence[Settings]) -> list[Settings]:
    """Of each run, the keys in which any two differ. A key that a run lacks is None."""
    keys = dict.fromkeys(key for run in runs for key in run)
    tasks = [run for run in runs if run.get("task")]

    def varies(key: str) -> bool:
        """A script has none of a task's keys, which is no news."""
        among = tasks if key != "task" and key.partition(".")[0] in TASK_KEYS else runs
        return any(run.get(key) != among[0].get(key) for run in among)

    varied = list(filter(varies, keys))
    return [{key: run.get(key) for key in varied} for run in runs]


def changes(submission: Submission, spec: Spec, workdir: Path) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that would make it another experiment."""
    before, now = differing([settings_of(submission), _comparable(spec.stored(), workdir)])
    return {
        key: (before[key], now[key])
        for key in before
        if key.partition(".")[0] in _OF_THE_RESULT and key.removeprefix("train.") not in _OF_THE_SPEED
    }


def in_words(changed: Mapping[str, tuple[Any, Any]]) -> str:
    told = [f"{key} was {as_text(old)} and is now {as_text(new)}" for key, (old, new) in changed.items()]
    more = [f"and {len(told) - _MOST_IN_WORDS} more"] if len(told) > _MOST_IN_WORDS else []
    return "; ".join([*told[:_MOST_IN_WORDS], *more])


def briefly(settings: Settings) -> str:
    pairs = zip(short_keys(list(settings)), settings.values(), strict=True)
    return " ".join(f"{key}={as_text(value)}" for key, value in pairs if value is not None)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)


def short_keys(keys: Sequence[str]) -> list[str]:
    """Of each key, the shortest end that says what it is, and that no other key shares."""
    ends = {key: [key.split(".", dots)[-1] for dots in reversed(range(key.count(".") + 1))] for key in keys}
    counts = Counter(end for own in ends.values() for end in own)
    return [next((end for end in ends[key] if counts[end] == 1 and _is_telling(end)), key) for key in keys]


@functools.cache
def _launcher_defaults() -> Settings:
    return flattened(Spec.model_construct(name="").model_dump(mode="json", include=set(LAUNCHER_KEYS)))


def _is_telling(end: str) -> bool:
    word = end.partition(".")[0]
    return word not in ("name", "every") and not word.isdecimal()


def _comparable(stored: Mapping[str, Any], workdir: Path) -> Settings:
    """The same project in another folder has the same settings."""
    settings = {key: value for key, value in flattened(stored).items() if key not in ("name", "storage")}
    if os.path.isabs(task := settings.get("task") or ""):  # noqa: PTH117 (it is more than a path)
        settings["task"] = os.path.relpath(task, workdir)
    if (script := settings.get("script")) and script[0] != "-m":
        settings["script"] = [os.path.relpath(script[0], workdir), *script[1:]]
    return settings
