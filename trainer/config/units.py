"""Quantities as people type them: `10_000 steps`, `2M samples`, `5m`, `32Gi`, `2-4`."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

Unit = Literal["steps", "epochs", "samples", "seconds"]


@dataclass(frozen=True)
class Interval:
    amount: Fraction
    unit: Unit

    def __str__(self) -> str:
        return f"{self.amount.numerator if self.amount.denominator == 1 else float(self.amount)} {self.unit}"


@dataclass(frozen=True)
class NodeRange:
    min: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}-{self.max}"


def parse_interval(value: Any) -> Interval:
    if isinstance(value, Interval):
        return value
    match = re.fullmatch(r"([\d.]+) ?(step|epoch|sample|s|second|m|h)s?", str(value))
    if not match:
        raise ValueError("write an amount and a unit, such as '10 epochs' or '5000 steps'")
    seconds = {"s": 1, "second": 1, "m": 60, "h": 3600}.get(match[2])
    unit: Any = "seconds" if seconds else match[2] + "s"
    return Interval(Fraction(match[1]) * (seconds or 1), unit)


def parse_nodes(value: Any) -> NodeRange:
    low, _, high = str(value).partition("-")
    return NodeRange(int(low), int(high or low))


Length = Annotated[Interval, PlainValidator(parse_interval), PlainSerializer(str)]
"""Steps, epochs or samples."""
Period = Length
"""Steps, epochs, samples or a time."""
Seconds = Annotated[
    float, PlainValidator(lambda v: float(v if isinstance(v, int | float) else parse_interval(v).amount))
]
Bytes = int
Nodes = Annotated[NodeRange, PlainValidator(parse_nodes), PlainSerializer(str)]
