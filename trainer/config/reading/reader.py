"""From a file or a dict to a checked `Config` with absolute paths, or to one error listing every problem."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer.config.model import Config
from trainer.config.problems import Problem, closest, explain
from trainer.config.reading.document import read_document
from trainer.config.reading.overrides import with_override
from trainer.config.reading.task_check import check_task, missing_file
from trainer.config.script import TASK_KEYS, script_words
from trainer.config.section import Keys, Section
from trainer.config.tasks import split_task
from trainer.config.values import is_url
from trainer.errors import ConfigError

LAUNCHER_KEYS = ("image", "code", "setup", "script", "kubernetes", "docker", "slurm", "ray")
"""Top-level keys that only the launcher reads, beside the sections of plug-ins."""
SCHEDULER_PLUGINS = "elastic_launcher.schedulers"
"""The group of entry points. A plug-in's name is also the key of its section."""

_MOST_PROBLEMS = 50

S = TypeVar("S", bound=Section)


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The trainer's part of a spec file."""
    return read_file(Config, path, overrides, ignored=_launcher_keys())


def config_from(values: Mapping[str, Any]) -> Config:
    """The same from Python, with paths relative to the working directory."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"settings must be a dict with the keys of a spec, not a {type(values).__name__}")
    config, problems = _check(Config, values, Path.cwd(), _launcher_keys())
    if config is None:
        raise _error([str(problem) for problem in problems])
    return config


def read_file(
    model: type[S],
    path: Path,
    overrides: Sequence[str] = (),
    *,
    ignored: Collection[str] = (),
    partial: bool = False,
) -> S:
    """Skips the `ignored` top-level keys, and with `partial` all those that the model does not have."""
    root, problems = read_document(path)
    model = model.for_keys([*root.value(), *(override.partition(".")[0].strip() for override in overrides)])
    bad_flags = []
    for override in overrides:
        try:
            root = with_override(root, override, model)
        except ValueError as error:
            bad_flags.append(str(error))
    values = root.value(model)
    if partial:
        # A misspelt `storage` must not pass for an absent one.
        absent = model.model_fields.keys() - values.keys()
        ignored = [key for key in values.keys() - model.model_fields.keys() if not closest(key, absent, 0.8)]
    section, more = _check(model, values, path.parent.resolve(), ignored)
    problems = [problem for problem in problems if problem.keys[0] not in ignored] + more
    if section is not None and not problems and not bad_flags:
        return section
    located = [(root.origin_of(problem.keys), problem) for problem in problems]
    in_file = sorted(((at, p) for at, p in located if isinstance(at, int)), key=lambda pair: pair[0])
    in_flags = [f"{at}: {problem}" for at, problem in located if isinstance(at, str)]
    raise _error([*(f"{path}:{line}: {problem}" for line, problem in in_file), *in_flags, *bad_flags])


def _launcher_keys() -> list[str]:
    from importlib.metadata import entry_points  # Slow, and no command needs it here.

    return [*LAUNCHER_KEYS, *entry_points(group=SCHEDULER_PLUGINS).names - Config.model_fields.keys()]


def _check(
    model: type[S], given: Mapping[str, Any], folder: Path, ignored: Collection[str]
) -> tuple[S | None, list[Problem]]:
    values = {key: value for key, value in given.items() if key not in ignored}
    values.setdefault("storage", Config.model_fields["storage"].default)
    problems: list[Problem] = []
    try:
        model.model_validate(values)
    except ValidationError as error:
        problems = explain(error, model, also_known=ignored)
    faulty = {problem.keys for problem in problems}
    problems.extend(_anchor_paths(values, folder, faulty.__contains__))
    return (None if problems else model.model_validate(values)), problems


def _anchor_paths(values: dict[str, Any], folder: Path, faulty: Callable[[Keys], bool]) -> Iterator[Problem]:
    """Makes the well-formed paths among `values` absolute, and checks what they point at."""
    if not faulty(("storage",)):
        storage = values["storage"] = _absolute(values["storage"], folder)
        if os.path.isfile(storage):  # noqa: PTH113 (Path's method raises on a name that is too long)
            yield Problem(("storage",), f"{storage} is a file; name a directory")
    if values.get("task") and not faulty(("task",)):
        home, name = split_task(str(values["task"]))
        if home.endswith(".py"):
            values["task"] = f"{_absolute(home, folder)}:{name}"
        arguments = values.get("args") or {}
        yield from check_task(values["task"], None if faulty(("args",)) else [str(key) for key in arguments])
    if values.get("script") and not faulty(("script",)) and not any(faulty((key,)) for key in TASK_KEYS):
        file, *words = script_words(values["script"])
        values["script"] = [file := _absolute(str(file), folder), *words]
        if not os.path.isfile(file):  # noqa: PTH113 (as above)
            yield Problem(("script",), missing_file(Path(file)))
    streaming = values.get("streaming")
    if isinstance(streaming, Mapping) and streaming.get("prepared") and not faulty(("streaming", "prepared")):
        values["streaming"] = {**streaming, "prepared": _absolute(streaming["prepared"], folder)}
    train = values.get("train")
    if isinstance(train, Section):
        train = dict(train)
    if isinstance(train, Mapping) and train.get("init_from") and not faulty(("train", "init_from")):
        weights = _absolute(train["init_from"], folder)
        values["train"] = {**train, "init_from": weights}
        if not is_url(weights) and not os.path.exists(weights):  # noqa: PTH110 (as above)
            yield Problem(("train", "init_from"), missing_file(Path(weights)))


def _absolute(location: str | Path, folder: Path) -> str:
    """Keeps symbolic links: a link's name may carry the suffix that says how to read it."""
    text = os.fsdecode(location)
    if is_url(text):
        return text
    return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111 (Path's raises on ~typo)


def _error(lines: list[str]) -> ConfigError:
    rest = [f"... and {len(lines) - _MOST_PROBLEMS} more"] if len(lines) > _MOST_PROBLEMS else []
    return ConfigError("\n".join([*lines[:_MOST_PROBLEMS], *rest]))
