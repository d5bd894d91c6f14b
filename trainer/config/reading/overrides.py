"""`--set key.path=value`, applied to a spec's tree before anything is checked."""

from dataclasses import replace
from typing import Any, get_origin

from trainer.config.problems import dotted, may_show
from trainer.config.reading.document import DEEPEST, Node, Unreadable, parse
from trainer.config.section import expected_at


def with_override(root: Node, override: str, model: Any) -> Node:
    """A new tree. Raises a `ValueError` that names the flag."""
    path, equals, text = override.partition("=")
    keys = tuple(path.strip().split("."))
    if not equals or not all(keys) or len(keys) > DEEPEST:
        # Without the `=`, nothing tells the key from a value that may be a secret.
        shown = f" {path}" if path and may_show(keys, path) and path.replace(".", "").isidentifier() else ""
        raise ValueError(f"--set{shown}: write key.path=value, as in --set train.seed=1")
    known = expected_at(model, keys) is not Any
    flag = f"--set {dotted(keys)}={text if known and may_show(keys, text) else '...'}"
    try:
        return _with_value(root, keys, _value(text.strip(), flag), model)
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


def _with_value(node: Node, keys: tuple[str, ...], value: Node, expected: Any) -> Node:
    """Copies what it changes: through an alias, one node may stand in several places."""
    shorthand = getattr(expected, "shorthand", None)
    if not keys and shorthand and _is_word(value):
        keys = (shorthand,)
    if not keys:
        return value
    if get_origin(expected) is dict and expected_at(expected, [""]) is str:
        keys = (".".join(keys),)  # Labels and annotations have dots in their names.
    key, rest, below = keys[0], keys[1:], expected_at(expected, keys[:1])
    absent = Node("", value.origin)
    content = node.content
    if shorthand and _is_word(node):
        content = {shorthand: node}
    elif isinstance(content, str) and not _is_word(node):
        content = [] if get_origin(expected) in (tuple, list) else {}
    if isinstance(content, str):
        raise ValueError(f"what comes before {dotted((key,))!r} is a single value; set that as a whole")
    if isinstance(content, dict):
        changed = _with_value(content.get(key, absent), rest, value, below)
        return replace(node, content=content | {key: changed})
    if not key.isdecimal() or int(key) > len(content):
        raise ValueError(f"this is a list; name an entry from 0 to {len(content)}, or set it as [a, b]")
    index = int(key)
    changed = _with_value([*content, absent][index], rest, value, below)
    return replace(node, content=[*content[:index], changed, *content[index + 1 :]])


def _is_word(node: Node) -> bool:
    return isinstance(node.content, str) and node.value() is not None
