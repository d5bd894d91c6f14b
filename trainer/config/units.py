"""Quantities as people type them: `10_000 steps`, `2M samples`, `5m`, `32Gi`, `2-4`."""

import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

Unit = Literal["steps", "epochs", "samples", "tokens", "seconds", "percent"]

_LARGEST = 10**18
_LONGEST_SECONDS = 10**9  # Timeouts end up in system calls, which overflow not far above this.
_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d\d?)?"
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNTED: dict[str, Unit] = {"step": "steps", "epoch": "epochs", "sample": "samples", "token": "tokens"}
_SECONDS_IN = {
    name: Fraction(seconds)
    for names, seconds in {
        "ms": "0.001",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Interval:
    amount: Fraction
    unit: Unit

    def __str__(self) -> str:
        decimal = Decimal(self.amount.numerator) / self.amount.denominator
        amount = f"{decimal:f}" if decimal == self.amount else str(self.amount)
        if self.unit == "percent":
            return f"{amount}%"
        return f"{amount} {self.unit.removesuffix('s') if self.amount == 1 else self.unit}"


@dataclass(frozen=True)
class NodeRange:
    min: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}-{self.max}"


def number_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def parse_warmup(value: object) -> Interval:
    """Steps, epochs, samples, tokens or a share of the run, or none of them."""
    text = _text(value)
    if text == "0":
        return Interval(Fraction(0), "steps")
    if (interval := _counted(text)) is not None:
        return interval
    if _seconds(text) is not None:
        raise ValueError(
            "a time would make the result depend on the machines; count steps, epochs or samples"
        )
    raise ValueError(_unit_advice(text, "'10 epochs', '5000 steps' or '2M samples'"))


def parse_length(value: object) -> Interval:
    interval = parse_warmup(value)
    if not interval.amount:
        raise ValueError(f"must be more than zero, such as '1 {interval.unit.removesuffix('s')}'")
    return interval


def parse_duration(value: object) -> Interval:
    interval = parse_length(value)
    if interval.unit == "percent":
        raise ValueError("is what percentages are shares of; count steps, epochs or samples")
    return interval


def parse_period(value: object) -> Interval:
    text = _text(value)
    if _counted(text) is not None:
        return parse_length(text)
    if (seconds := _seconds(text)) is None:
        raise ValueError(_unit_advice(text, "'5m', '500 steps' or '1 epoch'"))
    return Interval(_usable_time(seconds), "seconds")


def parse_seconds(value: object) -> float:
    text = _text(value)
    seconds = _amount(text) if re.fullmatch(_NUMBER, text) else _seconds(text)
    if seconds is None:
        raise ValueError("must be a time, such as '30s', '5m', '1h30m' or '12:00:00'")
    return float(_usable_time(seconds))


def parse_bytes(value: object) -> int:
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])(i?))?b?", _text(value).lower())
    if not match:
        raise ValueError("must be a size, such as '32Gi' or '512Mi'")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    size = int(_amount(match[1]) * (1024 if match[3] else 1000) ** power)
    if not 10**6 <= size <= _LARGEST:
        raise ValueError(f"is {size} bytes; write a size with its unit, such as '32Gi' or '512Mi'")
    return size


def parse_nodes(value: object) -> NodeRange:
    match = re.fullmatch(r"(\d{1,6})(?: ?(?:[-:\u2013]|\.\.) ?(\d{1,6}))?", _text(value))
    if not match:
        raise ValueError("must be a number, such as 2, or a range, such as 2-4")
    low, high = int(match[1]), int(match[2] or match[1])
    if min(low, high) < 1:
        raise ValueError("a run needs at least one node; count from 1")
    if low > high:
        raise ValueError(f"the minimum is above the maximum; did you mean {high}-{low}?")
    return NodeRange(low, high)


def parse_gpus(value: object) -> int | Literal["auto"]:
    text = _text(value).lower()
    if text == "auto":
        return "auto"
    if not re.fullmatch(r"\+?\d+(_\d+)*(\.0*)?", text):
        raise ValueError("must be a whole number from 0 up, or `auto`")
    return int(text.partition(".")[0])


def _text(value: object) -> str:
    """The value with single spaces, or "" (which no parser takes) if it cannot be a quantity."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds()} seconds"
    if not isinstance(value, str | int | float | Interval | NodeRange):
        return ""
    text = " ".join(str(value).split())
    return text if len(text) <= 200 else ""


def _amount(text: str) -> Fraction:
    return Fraction(text.replace(",", ""))


def _counted(text: str) -> Interval | None:
    if share := re.fullmatch(rf"({_NUMBER}) ?(?:%|percent)", text.lower()):
        if _amount(share[1]) > 100:
            raise ValueError("is more than the whole run; write at most 100%")
        return Interval(_amount(share[1]), "percent")
    amount = rf"{_NUMBER}|\d+/[1-9]\d*|[1-9]\d?\d?(?:,\d\d\d)+"
    match = re.fullmatch(rf"({amount}) ?([kmbgt]?) ?(step|epoch|sample|token)s?", text.lower())
    if not match:
        return None
    interval = Interval(_amount(match[1]) * _MULTIPLIERS[match[2]], _COUNTED[match[3]])
    if interval.unit == "epochs" and "," in text:
        raise ValueError("the comma could be a decimal mark; write 1.5 or 1500")
    if interval.unit != "epochs" and interval.amount.denominator != 1:
        raise ValueError(f"{interval.unit} come whole; round the number, or count epochs")
    if interval.amount > _LARGEST:
        raise ValueError("is more than a run can count; write at most 1e18")
    return interval


def _seconds(text: str) -> Fraction | None:
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return Fraction(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    part = rf"({_NUMBER}) ?([a-zA-Z]+) ?"
    if not text or re.sub(part, "", text):
        return None
    total = Fraction(0)
    for amount, unit in re.findall(part, text):
        if unit == "M" or unit.lower() not in _SECONDS_IN:  # A capital M means millions.
            return None
        total += _amount(amount) * _SECONDS_IN[unit.lower()]
    return total


def _usable_time(seconds: Fraction) -> Fraction:
    if not seconds:
        raise ValueError("must be more than zero, such as '30s'")
    if seconds > _LONGEST_SECONDS:
        raise ValueError("is too long to wait for; write at most '10000 days'")
    return seconds


def _unit_advice(text: str, examples: str) -> str:
    if re.fullmatch(rf"{_NUMBER}[kKM]?", text):
        return f"needs a unit; did you mean '{text} steps' or '{text} epochs'?"
    return f"must be a positive amount and a unit, such as {examples}"


def _schema(title: str, pattern: str, *others: dict[str, Any]) -> WithJsonSchema:
    """For editors, which only need to catch the wrong kind of value. The title links to the reference."""
    return WithJsonSchema({"title": title, "anyOf": [{"type": "string", "pattern": pattern}, *others]})


_COUNT = (
    r"^[\d.].*([sS][tT][eE][pP]|[eE][pP][oO][cC][hH]|[sS][aA][mM][pP][lL][eE]|[tT][oO][kK][eE][nN])[sS]?$"
)
_LENGTH = rf"{_COUNT}|^[\d.].*(%|[pP][eE][rR][cC][eE][nN][tT])$"
_POSITIVE = {"type": "number", "exclusiveMinimum": 0}

Duration = Annotated[
    Interval, PlainValidator(parse_duration), PlainSerializer(str), _schema("length", _COUNT)
]
"""Steps, epochs, samples or tokens."""
Length = Annotated[Interval, PlainValidator(parse_length), PlainSerializer(str), _schema("length", _LENGTH)]
"""The same, or a share of the run."""
Warmup = Annotated[
    Interval, PlainValidator(parse_warmup), PlainSerializer(str), _schema("length", _LENGTH, {"const": 0})
]
"""A length that may be zero."""
Period = Annotated[
    Interval,
    PlainValidator(parse_period),
    PlainSerializer(str),
    _schema("length or time", r"^[\d.].*([a-zA-Z%]|:\d\d)$"),
]
"""A length or a time."""
Seconds = Annotated[float, PlainValidator(parse_seconds), _schema("time", r"^[\d.]", _POSITIVE)]
Bytes = Annotated[int, PlainValidator(parse_bytes), _schema("size", r"^[\d.]", _POSITIVE)]
Nodes = Annotated[
    NodeRange,
    PlainValidator(parse_nodes),
    PlainSerializer(str),
    _schema("number or range", r"^\d+(\D+\d+)?$", {"type": "integer", "minimum": 1}),
]
Gpus = Annotated[
    int | Literal["auto"],
    PlainValidator(parse_gpus),
    _schema("number or auto", r"^(\+?\d[\d_.]*|[aA][uU][tT][oO])$", {"type": "integer", "minimum": 0}),
]
