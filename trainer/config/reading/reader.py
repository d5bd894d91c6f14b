"""From a file or a dict to a checked `Config` with absolute paths, or to one error listing every problem."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer.config.model import Config
from trainer.config.problems import Problem, closest, explain
from trainer.config.reading.composing import Tree, compose
from trainer.config.reading.task_check import check_task, missing_file
from trainer.config.reading.variables import Remark
from trainer.config.script import TASK_KEYS, script_words
from trainer.config.section import Keys, Section
from trainer.config.tasks import split_task
from trainer.config.values import is_url
from trainer.errors import ConfigError

LAUNCHER_KEYS = (
    "image",
    "code",
    "setup",
    "script",
    "kubernetes",
    "docker",
    "slurm",
    "ray",
    "sweep",
    "extends",
)
"""Top-level keys that only the launcher reads, beside the sections of plug-ins."""
SCHEDULER_PLUGINS = "elastic_launcher.schedulers"
"""The group of entry points. A plug-in's name is also the key of its section."""

_MOST_PROBLEMS = 50

S = TypeVar("S", bound=Section)
FolderOf = Callable[[Keys], Path | None]
"""What the path under some keys is relative to. None leaves it alone."""


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The trainer's part of a spec file."""
    tree = compose(Config, path, overrides)
    if tree.is_sweep:
        raise ConfigError(
            f"{path} is a sweep, which only `launcher submit` runs. For one run, set sweep=null."
        )
    for warning in tree.warnings:
        print(f"WARNING: {warning}", file=sys.stderr)
    return read_tree(Config, tree, ignored=_launcher_keys())


def config_from(values: Mapping[str, Any]) -> Config:
    """The same from Python, with paths relative to the working directory."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"settings must be a dict with the keys of a spec, not a {type(values).__name__}")
    # These two decide what is trained, so they must not be passed over as the other keys of a file are.
    for key in (key for key in ("extends", "sweep") if values.get(key)):
        raise ConfigError(
            f"{key}: is only for `launcher submit` and launcher.submit(); remove it, or use those"
        )
    config, problems = _check(Config, values, lambda _: Path.cwd(), _launcher_keys())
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
    return read_tree(model, compose(model, path, overrides), ignored=ignored, partial=partial)


def read_tree(model: type[S], tree: Tree, *, ignored: Collection[str] = (), partial: bool = False) -> S:
    """Skips the `ignored` top-level keys, and with `partial` all those that the model does not have."""
    if issubclass(tree.model, model):  # It has the sections of plug-ins too.
        model = tree.model
    values = tree.root.value(model)
    if partial:
        # A misspelt `storage` must not pass for an absent one.
        absent = model.model_fields.keys() - values.keys()
        ignored = [key for key in values.keys() - model.model_fields.keys() if not closest(key, absent, 0.8)]
    section, more = _check(model, values, tree.folder_of, ignored)
    remarks = [remark for remark in tree.problems if remark.problem.keys[0] not in ignored]
    # A value whose variable is missing is one mistake, whatever else is wrong with its text.
    unfilled = {problem.keys for node, problem in remarks if "${env:" in str(node.content)}
    remarks += [Remark(tree.root.at(one.keys), one) for one in more if one.keys not in unfilled]
    if section is not None and not remarks and not tree.bad_flags:
        return section
    remarks.sort(key=lambda one: (0, str(one.node.file), one.node.origin) if one.node.file else (1,))
    raise _error([*map(str, remarks), *tree.bad_flags])


def _launcher_keys() -> list[str]:
    from importlib.metadata import entry_points  # Slow, and no command needs it here.

    return [*LAUNCHER_KEYS, *entry_points(group=SCHEDULER_PLUGINS).names - Config.model_fields.keys()]


def _check(
    model: type[S], given: Mapping[str, Any], folder_of: FolderOf, ignored: Collection[str]
) -> tuple[S | None, list[Problem]]:
    values = {key: value for key, value in given.items() if key not in ignored}
    if "storage" in model.model_fields:
        values.setdefault("storage", Config.model_fields["storage"].default)
    problems: list[Problem] = []
    try:
        model.model_validate(values)
    except ValidationError as error:
        problems = explain(error, model, also_known=ignored)
    faulty = {problem.keys for problem in problems}
    if values.get("script") and any((key,) in faulty for key in TASK_KEYS):
        faulty.add(("script",))
    problems.extend(_anchor_paths(values, lambda keys: None if keys in faulty else folder_of(keys)))
    return (None if problems else model.model_validate(values)), problems


def _anchor_paths(values: dict[str, Any], folder_of: FolderOf) -> Iterator[Problem]:
    """Makes the paths among `values` absolute, and checks what they point at."""
    if "storage" in values and (folder := folder_of(("storage",))):
        storage = values["storage"] = _absolute(values["storage"], folder)
        if os.path.isfile(storage):  # noqa: PTH113 (Path's method raises on a name that is too long)
            yield Problem(("storage",), f"{storage} is a file; name a directory")
    if values.get("task") and (folder := folder_of(("task",))):
        home, name = split_task(str(values["task"]))
        if home.endswith(".py"):
            values["task"] = f"{_absolute(home, folder)}:{name}"
        arguments = values.get("args") or {}
        yield from check_task(
            values["task"], list(map(str, arguments)) if isinstance(arguments, Mapping) else None
        )
    if values.get("script") and (folder := folder_of(("script",))):
        file, *words = script_words(values["script"])
        if file != "-m":
            values["script"] = [file := _absolute(str(file), folder), *words]
            if not os.path.isfile(file):  # noqa: PTH113 (as above)
                yield Problem(("script",), missing_file(Path(file)))
    streaming = values.get("streaming")
    prepared = isinstance(streaming, Mapping) and streaming.get("prepared")
    if prepared and (folder := folder_of(("streaming", "prepared"))):
        values["streaming"] = {**values["streaming"], "prepared": _absolute(prepared, folder)}
    train = values.get("train")
    if isinstance(train, Section):
        train = dict(train)
    if (
        isinstance(train, Mapping)
        and train.get("init_from")
        and (folder := folder_of(("train", "init_from")))
    ):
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
