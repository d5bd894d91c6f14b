"""From a spec with a `sweep` section to its trials. Nothing here touches the storage."""

import hashlib
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from launcher.runs.settings import short_keys
from launcher.spec.model import Spec
from launcher.spec.sections.sweep import Range, Sweep
from trainer.config.problems import Problem
from trainer.config.reading.composing import Tree
from trainer.config.reading.document import Node
from trainer.config.reading.overrides import with_value
from trainer.config.reading.reader import read_tree
from trainer.config.reading.variables import Remark
from trainer.config.section import Keys, Section, expected_at
from trainer.config.values import RunName
from trainer.errors import ConfigError
from trainer.run.records import Halving, Trial

_LONGEST_NAME = 100
_DRAWS_PER_TRIAL = 20
"""Draws that repeat an earlier one are passed over, and small lists may hold fewer than `trials`."""


class _Head(Section):
    """The rest of the spec need only be valid once a trial's values are in it."""

    name: RunName
    sweep: Sweep


@dataclass(frozen=True)
class PlannedTrial:
    spec: Spec
    trial: Trial


def plan_trials(tree: Tree) -> list[PlannedTrial]:
    """Every trial is checked, so that a mistake in the last one shows before the first starts."""
    others = tree.root.value().keys() - _Head.model_fields.keys()
    head = read_tree(_Head, tree, ignored=others)
    sweep = head.sweep
    for key, part in (dict.fromkeys(sweep.grid, "grid") | dict.fromkeys(sweep.random, "random")).items():
        keys, choices = tuple(key.split(".")), tree.root.at(("sweep", part, key))
        if tree.root.value_at(keys) is not None and tree.outranks(tree.root.at(keys), choices):
            raise _refusal(tree, keys, f"is varied by the sweep; give its values under sweep.{part}")
    grid = {key: _listed(tree, "grid", key) for key in sweep.grid}
    planned: dict[str, PlannedTrial] = {}
    for drawn, values in itertools.product(_draws(tree, sweep), itertools.product(*grid.values())):
        chosen = dict(zip(grid, values, strict=True)) | drawn
        settings = _values_of(chosen, tree)
        name = trial_name(head.name, settings)
        spec = read_tree(Spec, _with(tree, chosen | {"name": replace(tree.root.at(("name",)), content=name)}))
        trial = Trial(sweep=head.name, settings=settings, halving=_halving(tree, spec, sweep))
        planned.setdefault(name, PlannedTrial(spec, trial))
    return list(planned.values())


def trial_name(sweep: str, settings: Mapping[str, Any]) -> str:
    """It depends on nothing but the settings, so a trial keeps its name when others are added."""
    words, is_exact = [], True
    keys = sorted(settings)
    for label, value in zip(short_keys(keys), map(settings.get, keys), strict=True):
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
            value = int(value)
        text = f"_{value}" if isinstance(value, str) else json.dumps(value).replace("e+", "e")
        # Text with a dash could pass for several settings, and a name cannot end in a dot.
        is_exact &= not isinstance(value, str) or re.fullmatch(r"\w+(\.\w+)*", value) is not None
        words.append(label + text)
    name = "-".join([sweep, *words])
    safe = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)
    if is_exact and safe == name and len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{safe[: _LONGEST_NAME - 7].rstrip('_')}-{digest}"


def draw(span: Range, generator: random.Random, *, whole: bool) -> float:
    """Three digits are enough to tell trials apart, unless the range is narrow."""
    low, high = span.min, span.max + whole
    share = generator.random()
    value = math.exp(math.log(low) + share * math.log(high / low)) if span.log else low + share * (high - low)
    if whole:
        return min(max(math.floor(value), span.min), span.max)
    digits = 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), span.min), span.max)


def _draws(tree: Tree, sweep: Sweep) -> Iterator[dict[str, Node]]:
    """Each key and number has a generator of its own, so more `trials` leave the earlier ones as they are."""
    seen: list[dict[str, Any]] = []
    wanted = sweep.trials or 1
    for number in range(_DRAWS_PER_TRIAL * wanted):
        drawn = {}
        for key, choices in sweep.listed("random").items():
            generator = random.Random(f"{sweep.seed} {key} {number}")
            if isinstance(choices, list):
                # random() alone is promised to be the same in every version of Python.
                drawn[key] = _listed(tree, "random", key)[int(generator.random() * len(choices))]
            else:
                span = Range.model_validate(choices)
                expected = expected_at(tree.model, key.split("."))
                whole = expected is int or (expected is not float and isinstance(span.min + span.max, int))
                text = repr(draw(span, generator, whole=whole))
                drawn[key] = replace(tree.root.at(("sweep", "random", key)), content=text)
        if (values := _values_of(drawn, tree)) not in seen:
            seen.append(values)
            yield drawn
        if len(seen) == wanted:
            return


def _listed(tree: Tree, part: str, key: str) -> list[Node]:
    values = tree.root.at(("sweep", part, key)).content
    assert isinstance(values, list)
    return values


def _values_of(chosen: Mapping[str, Node], tree: Tree) -> dict[str, Any]:
    return {key: node.value(expected_at(tree.model, key.split("."))) for key, node in chosen.items()}


def _with(tree: Tree, chosen: Mapping[str, Node]) -> Tree:
    root = tree.root
    for key, node in chosen.items():
        try:
            root = with_value(root, tuple(key.split(".")), node, tree.model)
        except ValueError as error:
            raise ConfigError(str(Remark(node, Problem(("sweep", key), str(error))))) from None
    return replace(tree, root=root)


def _halving(tree: Tree, spec: Spec, sweep: Sweep) -> Halving | None:
    if sweep.halving is None:
        return None
    if not (spec.validation.best and spec.validation.every):
        raise _refusal(
            tree, ("sweep", "halving"), "needs a task with `validation.every` and `validation.best`"
        )
    return Halving(**dict(spec.validation.best[0]), **dict(sweep.halving))


def _refusal(tree: Tree, keys: Keys, cause: str) -> ConfigError:
    return ConfigError(str(Remark(tree.root.at(keys), Problem(keys, cause))))
