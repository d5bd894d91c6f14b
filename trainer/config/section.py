"""The base of every group of keys, and what its annotations say about the value a key expects."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

Keys = tuple[str | int, ...]
"""The way from the top of a spec to one of its values."""


class Section(BaseModel):
    """A validator's `ValueError` is shown after the key's name, so it gives the cause and the remedy.

    Checks across keys are field validators that read `info.data`: unlike model validators they still run
    when another key is wrong, so the user gets every problem at once.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    shorthand: ClassVar[str | None] = None
    """The key that a bare word stands for, as in `optimizer: adamw`."""
    path_keys: ClassVar[tuple[str, ...]] = ()
    """Keys with paths relative to the spec. One that a base in another folder gives is made absolute."""

    @classmethod
    def for_keys(cls, keys: Collection[str]) -> type[Self]:
        """The class that reads a mapping with these keys. It is a subclass if plug-ins own some of them."""
        return cls

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        if cls.shorthand and isinstance(values, str):
            return {cls.shorthand: values}
        if not isinstance(values, Mapping):
            return values
        headings = _headings_of(cls)
        return {key: value for key, value in values.items() if value is not None or key not in headings}

    @field_validator("*", mode="before")
    @classmethod
    def _take_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        expected = _expected_by(cls, info.field_name or "")
        if expected in (int, float) and isinstance(value, bool):
            raise ValueError("must be a number, such as 1")
        if expected is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        if get_origin(expected) is Literal and isinstance(value, str):
            return next((word for word in get_args(expected) if str(word).lower() == value.lower()), value)
        return value


class Inside(ValueError):
    """Raised by a validator to blame values below its own key."""

    def __init__(self, causes: Mapping[Keys, str]) -> None:
        super().__init__("; ".join(causes.values()))
        self.causes = causes


def expected_at(annotation: Any, keys: Sequence[str | int]) -> Any:
    """The type found by following `keys`, without its constraints and `| None`. `Any` if unknown."""
    expected = _bare(annotation)
    for key in keys:
        arguments = get_args(expected)
        if section := as_section(expected):
            field = section.model_fields.get(str(key))
            expected = _bare(field.annotation) if field else Any
        elif get_origin(expected) in (dict, Mapping):
            expected = _bare(arguments[1])
        elif get_origin(expected) in (tuple, list, Sequence):
            expected = _bare(arguments[0])
        else:
            return Any
    return expected


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys. A list stays one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def is_heading(field: FieldInfo) -> bool:
    """Whether the key holds entries. It reads as null, and keeps its default, if all are commented out."""
    return isinstance(field.get_default(call_default_factory=True), BaseModel | dict | tuple | list)


def as_section(expected: Any) -> type[BaseModel] | None:
    return expected if isinstance(expected, type) and issubclass(expected, BaseModel) else None


@functools.cache
def _headings_of(section: type[Section]) -> set[str]:
    """Cached, like the next, since `list` reads the settings of hundreds of runs."""
    return {name for name, field in section.model_fields.items() if is_heading(field)}


@functools.cache
def _expected_by(section: type[Section], key: str) -> Any:
    return expected_at(section, [key])


def _bare(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        choices = [choice for choice in get_args(annotation) if choice is not NoneType]
        return _bare(choices[0]) if len(choices) == 1 else Any
    return annotation
