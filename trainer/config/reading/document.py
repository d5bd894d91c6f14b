"""A YAML file as a tree that remembers each value's line and spelling.

The tree is built from PyYAML's events because its loaders follow YAML 1.1 (`no` is false, `1e-4` is text),
forget lines, let a repeated key win, and put no limit on what aliases expand to.
"""

import numbers
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_origin

import yaml

from trainer.config.problems import Problem
from trainer.config.section import Keys, expected_at
from trainer.errors import ConfigError
from trainer.text import decode

LARGEST_FILE = 2**20
MOST_VALUES = 50_000
DEEPEST = 32

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_HARMLESS_TAGS = {None, *(f"tag:yaml.org,2002:{n}" for n in ("int", "float", "bool", "null", "map", "seq"))}
_NOT_TEXT = "has bytes that are not text; save the spec as UTF-8"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_WORDS: dict[str, object] = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_SYNTAX_ADVICE = {
    "nesting": "keep data in files that the task reads",
    "tab": "indent with spaces, not tabs",
    "cannot start any token": "indent with spaces, not tabs, and quote a value that starts with @, % or `",
    "mapping values": "line this key up with its neighbours, or quote a value that holds ': '",
    "escape": "use single quotes around text with backslashes",
    "quoted scalar": "close the quotes",
    "flow": "close each [ and {, and put commas between the entries",
    "alias": "quote a value that starts with *",
    "simple key": "write `key: value`, with a space after the colon",
}


@dataclass(frozen=True)
class Node:
    content: "str | list[Node] | dict[str, Node]"
    origin: int | str
    """A line of the file, or the flag that set it."""
    quoted: bool = False
    file: Path | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.origin}" if isinstance(self.origin, int) else self.origin

    def value(self, expected: Any = Any) -> Any:
        """Plain data. Where text is expected it stays as typed, so `1.10` and `true` lose nothing."""
        if isinstance(self.content, dict):
            return {key: node.value(expected_at(expected, [key])) for key, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.value(expected_at(expected, [0])) for node in self.content]
        if self.quoted:
            return self.content
        scalar = _scalar(self.content)
        wants_text = expected is str or get_origin(expected) is Literal
        return self.content if wants_text and scalar is not None else scalar

    def at(self, keys: Keys) -> "Node":
        """The value under those keys; for a missing one, the group that lacks it."""
        child = self._child(keys[0]) if keys else None
        return child.at(keys[1:]) if child else self

    def value_at(self, keys: Keys) -> Any:
        """None for a missing one."""
        if not keys:
            return self.value()
        return child.value_at(keys[1:]) if (child := self._child(keys[0])) else None

    def origin_of(self, keys: Keys) -> int | str:
        return self.at(keys).origin

    def _child(self, key: str | int) -> "Node | None":
        if isinstance(self.content, dict):
            return self.content.get(str(key))
        if isinstance(self.content, list) and key in range(len(self.content)):
            return self.content[int(key)]
        return None


def node_of(value: Any, origin: str, depth: int = 0) -> Node:
    """The tree that reads as this Python value."""
    if depth > DEEPEST:
        raise ConfigError(
            f"{origin}: nested more than {DEEPEST} deep; keep data in files that the task reads"
        )
    if isinstance(value, Mapping):
        return Node({str(key): node_of(item, origin, depth + 1) for key, item in value.items()}, origin)
    if isinstance(value, list | tuple):
        return Node([node_of(item, origin, depth + 1) for item in value], origin)
    if isinstance(value, str | os.PathLike):
        return Node(os.fspath(value), origin, quoted=True)
    if value is None or isinstance(value, bool | numbers.Integral):
        return Node("null" if value is None else str(value), origin)
    if isinstance(value, numbers.Real):
        return Node(re.sub("inf|nan", r".\g<0>", repr(float(value))), origin)
    raise ConfigError(
        f"{origin}: a {type(value).__name__} cannot be stored; pass text, numbers, lists and dicts"
    )


class Unreadable(Exception):
    """Nothing after this line can be trusted."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def read_document(path: Path) -> tuple[Node, list[Problem]]:
    """The file's top-level mapping, and the problems that did not stop the reading."""
    try:
        root, problems = parse(_read_text(path), file=path)
        if not isinstance(root.content, dict):
            found = "is empty" if root.content == "" else "is not made of `key: value` lines"
            raise Unreadable(1, f"the spec {found}; `launcher init` writes one to start from")
    except Unreadable as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None
    return root, problems


def parse(text: str, flag: str | None = None, file: Path | None = None) -> tuple[Node, list[Problem]]:
    if control := re.search("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise Unreadable(line, f"U+{ord(control[0]):04X} is not text; remove it, and save the spec as UTF-8")
    if text.startswith("```"):
        raise Unreadable(1, "``` is Markdown, not YAML; remove the first and last lines")
    builder = _Builder(yaml.parse(text, Loader=_PARSER), flag, file)
    try:
        return builder.document(), builder.problems
    except yaml.MarkedYAMLError as error:
        # str(error) may quote the line, and with it a secret.
        cause = " ".join(filter(None, (error.problem, error.context)))
        advice = next((a for sign, a in _SYNTAX_ADVICE.items() if sign in cause), "check the indentation")
        if error.problem_mark and "flow" in cause and text[: error.problem_mark.index].endswith("$"):
            advice = "inside [ ] and { }, put quotes around a value with ${env:NAME}"
        unclosed = any(sign in cause for sign in ("quoted scalar", "flow", "simple key"))
        mark = (unclosed and error.context_mark) or error.problem_mark
        raise Unreadable(mark.line + 1 if mark else 1, f"not valid YAML: {cause}; {advice}") from None
    except (yaml.YAMLError, UnicodeError):
        raise Unreadable(1, "not valid YAML; save the spec as UTF-8 text") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the spec: {error.strerror}; check the path") from None
    if len(data) > LARGEST_FILE:
        raise Unreadable(1, "the file is larger than 1 MiB; keep data in files that the task reads")
    # Bytes of another encoding do no harm in a comment; in a value, the builder reports their replacement.
    text = decode(data, errors="replace").lstrip("\ufeff").rstrip("\x1a")
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page often has no-break spaces where YAML needs plain ones.
    layout = r"(?m)^[ \xa0]*(?:-[ \xa0]+)?(?:[\w.-]+:[ \xa0]+)?"
    return re.sub(layout, lambda match: match[0].replace("\xa0", " "), text)


def _scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > 100 or re.fullmatch(r"[-+]?0[0-9_]+", text):  # 007 is an identifier, not seven.
        return text
    if re.fullmatch(rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+", text):
        return int(text, 0)
    if re.fullmatch(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?", text):
        return float(text)
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF|nan|NaN|NAN)", text):
        return float(text.replace(".", ""))
    return text


class _Builder:
    def __init__(self, events: Iterator[Any], flag: str | None, file: Path | None) -> None:
        self.problems: list[Problem] = []
        self._events = events
        self._flag, self._file = flag, file
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Node:
        root = Node("", self._flag or 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, ())
                if node.content == "" and not node.quoted:  # What follows a closing `---`.
                    continue
                if root.content != "":
                    raise Unreadable(_line(event), "a second document starts here; keep one run per file")
                root = node
        return root

    def _node(self, event: Any, keys: Keys) -> Node:
        line = _line(event)
        origin = self._flag or line
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable(line, "this alias has no finished anchor above; quote text starting with *")
            node = self._anchors[event.anchor]
            self._count_copy(node, len(keys), line)
            return node
        self._count("", len(keys), line)
        if event.tag not in _TEXT_TAGS | _HARMLESS_TAGS:
            raise Unreadable(line, "YAML tags are not supported; quote text that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            if "\ufffd" in event.value or "\0" in event.value:
                self.problems.append(Problem(keys, _NOT_TEXT))
            quoted = event.tag in _TEXT_TAGS or (bool(event.style) and event.tag is None)
            node = Node(event.value, origin, quoted, self._file)
        elif isinstance(event, yaml.SequenceStartEvent):
            entries = [self._node(item, (*keys, i)) for i, item in enumerate(self._entries())]
            node = Node(entries, origin, file=self._file)
        else:
            node = Node(self._mapping(keys), origin, file=self._file)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _entries(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, keys: Keys) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._entries():
            line = _line(event)
            key = self._node(event, (*keys, "?")) if not isinstance(event, yaml.ScalarEvent) else None
            name = key.content if key else event.value
            if not isinstance(name, str):
                raise Unreadable(line, "a key must be a word; quote text that starts with { or [")
            node = self._node(next(self._events), (*keys, name))
            if name == "<<":
                for source in node.content if isinstance(node.content, list) else [node]:
                    if not isinstance(source.content, dict):
                        raise Unreadable(line, "<< merges groups of keys; give it an alias of one")
                    merged = source.content | merged
                continue
            if "\ufffd" in name:
                self.problems.append(Problem((*keys, name), _NOT_TEXT))
            if name in own:
                first = "" if self._flag else f" (first on line {own[name].origin})"
                self.problems.append(Problem((*keys, name), f"is given twice{first}; keep one"))
            own[name] = replace(node, origin=self._flag or line)
        return merged | own

    def _count_copy(self, node: Node, depth: int, line: int) -> None:
        content = node.content
        self._count(content if isinstance(content, str) else "", depth, line)
        if isinstance(content, dict):
            self._characters += sum(map(len, content))
        if not isinstance(content, str):
            for child in content.values() if isinstance(content, dict) else content:
                self._count_copy(child, depth + 1, line)

    def _count(self, copied_text: str, depth: int, line: int) -> None:
        self._values += 1
        self._characters += len(copied_text)
        if depth > DEEPEST:
            raise Unreadable(line, f"nested more than {DEEPEST} deep; keep data in files that the task reads")
        if self._values > MOST_VALUES or self._characters > LARGEST_FILE:
            raise Unreadable(
                line, "too many values, counting what aliases repeat; keep data in files that the task reads"
            )


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
