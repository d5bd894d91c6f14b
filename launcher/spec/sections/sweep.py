"""The `sweep` section of a spec."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    GetCoreSchemaHandler,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import core_schema

from trainer.config.credentials import is_secret_argument, is_secret_variable
from trainer.config.section import Inside, Keys, Section

MOST_TRIALS = 1000
_SHARED_BY_ALL = ("name", "storage", "s3", "sweep", "extends", "notify")
_A_RANGE = "{min: 1e-4, max: 1e-1, log: true}"


class Range(Section):
    min: int | float
    max: int | float
    log: bool = False


class Choices:
    """A list of values, or a `Range`. `Sweep` checks them, since the errors of a union are obscure."""

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.any_schema()


class Halving(Section):
    """Stops poor trials early, by the first score under `validation.best`."""

    after: PositiveInt = 1
    """The validation at which trials are first compared."""
    factor: Annotated[int, Field(ge=2)] = 2
    """One in so many goes on, to be compared again after so many times as many validations."""


class Sweep(Section):
    """Makes `submit` run many trials of this spec. See [sweeps.md](sweeps.md)."""

    grid: dict[str, Annotated[Choices, WithJsonSchema({"type": "array"})]] = Field(default={})
    """A list of values for each key, as in `train.optimizer.lr: [1e-3, 3e-4]`. Every combination is tried."""
    random: dict[str, Annotated[Choices, WithJsonSchema({"type": ["array", "object"]})]] = Field(default={})
    """For each key, a list to draw from, or a range such as `{min: 1e-4, max: 1e-1, log: true}`."""
    trials: PositiveInt | None = None
    """How many draws `random` makes. Each is tried with every combination of `grid`."""
    seed: NonNegativeInt = 0
    """Decides the draws."""
    parallel: Annotated[int, Field(ge=1, le=MOST_TRIALS)] = 1
    """How many trials are submitted at a time."""
    halving: Halving | None = None

    @model_validator(mode="after")
    def _makes_trials(self) -> Self:
        if causes := dict(self._mistakes()):
            raise Inside(causes)
        if not (self.grid or self.random):
            raise ValueError("varies nothing; add `grid`, as in `grid: {train.optimizer.lr: [1e-3, 3e-4]}`")
        count = (self.trials or 1) * math.prod(len(values) for values in self.listed("grid").values())
        if count > MOST_TRIALS:
            raise ValueError(f"makes more than {MOST_TRIALS} trials; list fewer values, or use `random`")
        return self

    def listed(self, part: str) -> dict[str, Any]:
        return dict(getattr(self, part))

    def _mistakes(self) -> Iterator[tuple[Keys, str]]:
        if bool(self.random) != bool(self.trials):
            cause = (
                "is missing; say how many draws to make" if self.random else "is only for `random`; remove it"
            )
            yield ("trials",), cause
        for part in ("grid", "random"):
            for key, values in self.listed(part).items():
                if mistake := self._mistake_in_key(part, key) or _mistake_in_values(part, key, values):
                    yield (part, key), mistake

    def _mistake_in_key(self, part: str, key: str) -> str | None:
        first, *rest = key.split(".")
        if not all([first, *rest]):
            return "must be a key of the spec with dots, such as train.optimizer.lr"
        if first in _SHARED_BY_ALL:
            return "is the same for all trials; remove it here"
        if first == "env" and (not rest or is_secret_variable(rest[0])):
            return "may hold a secret, and a trial's settings are stored; vary one plain variable at a time"
        others = [*self.grid, *(other for other in self.random if other != key)]
        if outer := next(
            (o for o in others if key.startswith(f"{o}.") or (o, part) == (key, "random")), None
        ):
            return f"is already set by {outer!r}; keep one"
        return None


def _mistake_in_values(part: str, key: str, values: Any) -> str | None:
    if isinstance(values, list) and values:
        is_secret = any(is_secret_argument("", value) for value in values)
        return "holds a password, and a trial's settings are stored; remove it" if is_secret else None
    if part == "grid" or not isinstance(values, Mapping):
        dots = (
            f", and write the key with dots: {key}.{next(iter(values))}"
            if isinstance(values, dict) and values
            else ""
        )
        return f"must be a list of values{f' or a range such as {_A_RANGE}' * (part == 'random')}{dots}"
    try:
        span = Range.model_validate(values)
    except ValidationError:
        return f"must be a range such as {_A_RANGE}, or a list of values"
    if span.min >= span.max:
        return "needs a `min` below its `max`"
    return "needs a `min` above 0 for a log range" if span.log and span.min <= 0 else None
