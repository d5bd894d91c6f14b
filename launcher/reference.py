"""Generates the JSON Schema and the references of the spec and the commands: `make reference`."""

import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, WithJsonSchema
from pydantic.fields import FieldInfo

from launcher.cli import launcher
from launcher.spec.model import Spec
from launcher.spec.schema import json_schema
from trainer.config.section import as_section, expected_at

_PACKAGE = Path(__file__).parent
_DOCS = _PACKAGE.parent / "docs"
_MARKER = "<!-- `python -m launcher.reference` writes everything below this line. -->"
_FIRST_KEYS = (
    "name",
    "extends",
    "task",
    "args",
    "script",
    "storage",
    "s3",
    "env",
    "resources",
    "train",
    "validation",
    "checkpoint",
)
_KINDS = {str: "text", int: "whole number", float: "number", bool: "true or false"}


def generated_files() -> dict[Path, str]:
    """What each file should hold. A page keeps its prose, which is edited in place above the marker."""
    files = {_PACKAGE / "spec.schema.json": json.dumps(json_schema(Spec), indent=2) + "\n"}
    for page, generated in {_DOCS / "spec.md": key_tables(Spec), _DOCS / "commands.md": _commands()}.items():
        prose = page.read_text(encoding="utf-8").partition(_MARKER)[0]
        files[page] = f"{prose}{_MARKER}\n\n{generated}"
    return files


def _commands() -> str:
    root, sections = click.Context(launcher, info_name="launcher", terminal_width=100), []
    for name in launcher.list_commands(root):
        command = launcher.get_command(root, name)
        assert command
        usage = command.get_help(click.Context(command, root, name, help_option_names=[]))
        sections.append(f"## `{name}`\n\n```\n{usage}\n```\n")
    return "\n".join(sections)


def key_tables(model: type[BaseModel]) -> str:
    return "\n".join(_tables(model, ""))


def _tables(model: type[BaseModel], path: str) -> Iterator[str]:
    yield f"### `{path}`\n" if path else "## Keys\n"
    if model.__doc__:
        yield f"{inspect.cleandoc(model.__doc__)}\n"
    if shorthand := getattr(model, "shorthand", None):
        yield f"A single word stands for `{shorthand}`.\n"
    yield "| Key | Value | Default | Meaning |\n|---|---|---|---|"
    sections = {}
    for name, field in _in_reading_order(model):
        expected = expected_at(model, [name])
        kind, meaning = _unit(field) or _kind(expected), field.description or ""
        if section := as_section(expected) or as_section(expected_at(expected, [0])):
            below = f"{path}.{name}".lstrip(".")
            sections[below] = section
            kind = f"[{kind}](#{below.replace('.', '')})"
            meaning = meaning or inspect.cleandoc(section.__doc__ or "").partition("\n\n")[0]
        cells = (f"`{name}`", kind, _default(field), meaning)
        yield "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
    yield ""
    for below, section in sections.items():
        yield from _tables(section, below)


def _in_reading_order(model: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    first = _FIRST_KEYS if issubclass(model, Spec) else ()
    return [(name, model.model_fields[name]) for name in dict.fromkeys([*first, *model.model_fields])]


def _unit(field: FieldInfo) -> str | None:
    """The title of one of the types in `trainer.config.units`, optional or not."""
    optional = (note for choice in get_args(field.annotation) for note in getattr(choice, "__metadata__", ()))
    for note in (*field.metadata, *optional):
        if isinstance(note, WithJsonSchema) and note.json_schema and "title" in note.json_schema:
            return f"[{note.json_schema['title']}](#units)"
    return None


def _kind(expected: Any) -> str:
    if as_section(expected):
        return "section"
    if get_origin(expected) is Literal:
        return ", ".join(f"`{word}`" for word in get_args(expected))
    if get_origin(expected) in (tuple, list):
        entry = expected_at(expected, [0])
        return "list of text" if entry is str else f"list of {_kind(entry)}s"
    if get_origin(expected) in (dict, Mapping):
        return "`key: value` pairs"
    return _KINDS.get(expected, "")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.default
    if field.default_factory or isinstance(default, BaseModel) or default in (None, (), [], {}, ""):
        return ""
    if isinstance(default, float):
        return f"`{default:g}{'s' if _unit(field) else ''}`"
    return f"`{json.dumps(default) if isinstance(default, bool | tuple | list | dict) else default}`"


if __name__ == "__main__":
    for file, text in generated_files().items():
        file.write_text(text, encoding="utf-8")
