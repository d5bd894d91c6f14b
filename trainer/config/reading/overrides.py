"""`--set key.path=value`, applied to a spec's tree before anything is checked."""

import re
from dataclasses import replace
from typing import Any, get_origin

from trainer.config.problems import dotted, may_show
from trainer.config.reading.document import DEEPEST, Node, Unreadable, node_of, parse
from trainer.config.section import expected_at

Override = str | tuple[str, Any]
"""A flag's `key.path=value`, or a dotted key and a Python value."""


def first_key(override: Override) -> str:
    return re.split("[.=]", override if isinstance(override, str) else str(override[0]))[0].strip()


def with_override(root: Node, override: Override, model: Any) -> Node:
    """A new tree. Raises a `ValueError` that names the flag."""
    if not isinstance(override, str):
        keys = tuple(str(override[0]).split("."))
        origin = f"the override {dotted(keys)}"
        try:
            return with_value(root, keys, node_of(override[1], origin, len(keys)), model)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
    path, equals, text = override.partition("=")
    keys = tuple(path.strip().split("."))
    if not equals or not all(keys) or len(keys) > DEEPEST:
        # Without the `=`, nothing tells the key from a value that may be a secret.
        shown = f" {path}" if path and may_show(keys, path) and path.replace(".", "").isidentifier() else ""
        raise ValueError(f"--set{shown}: write key.path=value, as in --set train.seed=1")
    known = expected_at(model, keys) is not Any
    flag = f"--set {dotted(keys)}={text if known and may_show(keys, text) else '...'}"
    try:
        return with_value(root, keys, _value(text.strip(), flag), model)
    except (Unreadable, ValueError) as error:
        raise ValueError(f"{flag}: {error}") from None


def _value(text: str, flag: str) -> Node:
    """Only lists, groups and quoted text go through YAML, so that `#` and `: ` need no second quoting."""
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("has bytes that are not text; type it as UTF-8")
    if not text.startswith(("[", "{", "'", '"')):
        return Node(text, flag)
    node, problems = parse(text, flag)
    if problems:
        raise ValueError(str(problems[0]))
    return node


def with_value(node: Node, keys: tuple[str, ...], value: Node, expected: Any) -> Node:
    """Copies what it changes: through an alias, one node may stand in several places."""
    shorthand = getattr(expected, "shorthand", None)
    if not keys and shorthand and _is_word(value):
        keys = (shorthand,)
    if not keys:
        return value
    if get_origin(expected) is dict and expected_at(expected, [""]) not in (Any, object):
        keys = (".".join(keys),)  # Labels, annotations and a sweep's keys have dots in their names.
    key, rest, below = keys[0], keys[1:], expected_at(expected, keys[:1])
    absent = replace(value, content="", quoted=False)
    content = spelled_out(node, expected).content
    if isinstance(content, str) and not _is_word(node):
        content = [] if get_origin(expected) in (tuple, list) else {}
    if isinstance(content, str):
        raise ValueError(f"what comes before {dotted((key,))!r} is a single value; set that as a whole")
    if isinstance(content, dict):
        changed = with_value(content.get(key, absent), rest, value, below)
        return replace(node, content=content | {key: changed})
    if not key.isdecimal() or int(key) > len(content):
        raise ValueError(f"this is a list; name an entry from 0 to {len(content)}, or set it as [a, b]")
    index = int(key)
    changed = with_value([*content, absent][index], rest, value, below)
    return replace(node, content=[*content[:index], changed, *content[index + 1 :]])


def spelled_out(node: Node, expected: Any) -> Node:
    """`adamw` as `{name: adamw}`."""
    shorthand = getattr(expected, "shorthand", None)
    return replace(node, content={shorthand: node}, quoted=False) if shorthand and _is_word(node) else node


def _is_word(node: Node) -> bool:
    return isinstance(node.content, str) and node.value() is not None
