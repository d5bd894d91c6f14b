"""One tree from a spec, the bases that it `extends`, its `--set` flags and the variables that it names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.config.credentials import HIDDEN_VARIABLE
from trainer.config.problems import Problem
from trainer.config.reading.document import Node, node_of, read_document
from trainer.config.reading.overrides import Override, first_key, spelled_out, with_override
from trainer.config.reading.task_check import missing_file
from trainer.config.reading.variables import STORED, Remark, Substitution
from trainer.config.section import Keys, Section, as_section, expected_at
from trainer.errors import ConfigError

MOST_FILES = 50


@dataclass(frozen=True)
class Tree:
    """A spec that is complete, but not checked yet."""

    model: type[Section]
    root: Node
    folder: Path
    """The spec's own. Paths that come from no file are relative to it."""
    problems: Sequence[Remark] = ()
    bad_flags: Sequence[str] = ()
    warnings: Sequence[Remark] = ()
    files: Sequence[Path] = ()
    """A later one outranks an earlier one."""

    def outranks(self, node: Node, other: Node) -> bool:
        """Whether it comes from a later file, or from a flag."""
        ranks = {file: rank for rank, file in enumerate(self.files)}
        own, others = (ranks[one.file] if one.file else len(self.files) for one in (node, other))
        return own > others

    @property
    def is_sweep(self) -> bool:
        return self.root.value_at(("sweep",)) is not None

    def folder_of(self, keys: Keys) -> Path | None:
        """What a path under those keys is relative to. None for a stored one, which was settled long ago."""
        node = self.root.at(keys)
        return None if node.origin == STORED else _folder_of(node, self.folder)


def compose(model: type[Section], spec: Path | Mapping[str, Any], overrides: Sequence[Override] = ()) -> Tree:
    """Paths in a dict are relative to the working directory."""
    if not isinstance(spec, Path):
        bases = _Bases(model, Path.cwd())
        return _completed(model, bases.under(node_of(spec, "the spec"), ()), bases, overrides)
    bases = _Bases(model, spec.parent.resolve())
    return _completed(model, bases.read(spec, ()), bases, overrides)


def compose_stored(
    model: type[Section], stored: Mapping[str, Any], folder: Path, overrides: Sequence[Override] = ()
) -> Tree:
    """A run's own settings, in which only the flags may name variables or relative paths."""
    return _completed(model, node_of(stored, STORED), _Bases(model, folder), overrides)


def _completed(model: type[Section], root: Node, bases: "_Bases", overrides: Sequence[Override]) -> Tree:
    model = model.for_keys([*root.value(), *map(first_key, overrides)])
    bad_flags = []
    for override in overrides:
        try:
            root = with_override(root, override, model)
        except ValueError as error:
            bad_flags.append(str(error))
    variables = Substitution()
    root = _rebased(variables.applied_to(root), model, bases.folder)
    problems = [*bases.problems, *variables.problems]
    return Tree(model, root, bases.folder, problems, bad_flags, variables.warnings, bases.merged)


class _Bases:
    def __init__(self, model: type[Section], folder: Path) -> None:
        self._model, self.folder = model, folder
        self.problems: list[Remark] = []
        self.merged: list[Path] = []
        self._files = 0

    def read(self, path: Path, trail: tuple[Path, ...]) -> Node:
        root, problems = read_document(path)
        self.problems += [Remark(root.at(problem.keys), problem) for problem in problems]
        root = self.under(root, (*trail, path))
        self.merged.append(path)
        return root

    def under(self, root: Node, trail: tuple[Path, ...]) -> Node:
        """The mapping with what it extends merged in. Of several bases, the later one wins."""
        assert isinstance(root.content, dict)
        own = dict(root.content)
        named = own.pop("extends", None)
        merged = replace(root, content={})
        if named and named.value() is not None:
            for base in named.content if isinstance(named.content, list) else [named]:
                merged = _merged(merged, self.read(self._locate(base, trail), trail), self._model)
        return _merged(merged, replace(root, content=own), self._model)

    def _locate(self, base: Node, trail: tuple[Path, ...]) -> Path:
        def refusal(cause: str) -> ConfigError:
            return ConfigError(str(Remark(base, Problem(("extends",), cause))))

        variables = Substitution()
        name = variables.applied_to(base, ("extends",)).content
        if variables.problems:
            raise ConfigError(str(variables.problems[0]))
        if not isinstance(name, str) or not name.strip() or "\0" in name:
            raise refusal("must be the path of another spec, or a list of such paths")
        path = (base.file.parent if base.file else Path()) / os.path.expanduser(name)  # noqa: PTH111 (Path's raises)
        if os.path.realpath(shorter := os.path.normpath(path)) == os.path.realpath(path):
            path = Path(shorter)
        if not os.path.isfile(path):  # noqa: PTH113 (Path's method raises on a name that is too long)
            raise refusal(missing_file(path))
        if any(map(path.samefile, trail)):
            raise refusal(f"leads in a cycle: {' extends '.join(map(str, (*trail, path)))}; remove one link")
        self._files += 1
        if self._files > MOST_FILES:
            raise refusal(f"brings in more than {MOST_FILES} files; merge some of them")
        return path


def _merged(base: Node, own: Node, expected: Any) -> Node:
    """Mappings merge, and the rest replaces."""
    below, above = spelled_out(base, expected).content, spelled_out(own, expected).content
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return own
    merged = dict(below)
    for key, node in above.items():
        inner = expected_at(expected, [key])
        if key not in below:
            merged[key] = node
        elif node.value() is None and inner is not Any:  # In `args`, null is a value.
            del merged[key]
        elif key == HIDDEN_VARIABLE:  # What a base hides stays hidden.
            merged[key] = replace(node, content=f"{below[key].content} {node.content}")
        else:
            merged[key] = _merged(below[key], node, inner)
    return replace(own, content=merged)


def _rebased(node: Node, expected: Any, folder: Path, is_path: bool = False) -> Node:
    """A scheduler takes its sections' `path_keys` as relative to the spec, wherever they were written."""
    paths = getattr(as_section(expected), "path_keys", ())
    if isinstance(node.content, list):
        entry = expected_at(expected, [0])
        return replace(node, content=[_rebased(one, entry, folder, is_path) for one in node.content])
    if isinstance(node.content, dict):
        content = {
            key: _rebased(one, expected_at(expected, [key]), folder, key in paths)
            for key, one in node.content.items()
        }
        return replace(node, content=content)
    is_path = is_path or getattr(expected, "shorthand", None) in paths
    if is_path and node.value() and (home := _folder_of(node, folder)) != folder:
        return replace(node, content=os.path.normpath(home / os.path.expanduser(node.content)))  # noqa: PTH111
    return node


def _folder_of(node: Node, otherwise: Path) -> Path:
    return node.file.parent.resolve() if node.file else otherwise
