"""What must not change while a run is resumed, because the run would silently become another."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.config import Config
from trainer.config.model import Train
from trainer.errors import ConfigError

LENGTH_OF, SAMPLING_OF, CONTENT_OF, ORDER_OF = _ALWAYS = (
    "the length of",
    "the sample weights of",
    "the content of",
    "the order of",
)
"""These start keys that no version leaves out for a source that has the thing. So absence is a change."""
WEIGHT_OF, SHUFFLING_OF, MICRO_BATCH_OF = "the weight of", "the shuffling of", "the micro-batch size of"
TOKENS_OF = "the tokens per sample of"
_DATA = (*_ALWAYS, TOKENS_OF, WEIGHT_OF, SHUFFLING_OF, "train.drop_last")
_MICRO_BATCH = (MICRO_BATCH_OF, "train.micro_batch_size")


def spec_identity(config: Config) -> dict[str, Any]:
    train = config.train
    return {
        "train.seed": train.seed,
        "train.batch_size": train.batch_size,
        "train.micro_batch_size": train.micro_batch_size,
        "train.drop_last": train.drop_last,
        "train.optimizer.name": train.optimizer.name,
    }


class RefusedChange(ConfigError):
    def __init__(self, changes: str, remedy: str = "") -> None:
        super().__init__(changes, remedy)
        self.changes, self.remedy = changes, remedy

    def __str__(self) -> str:
        return (
            f"This would silently alter the run: {self.changes}. Undo the change, or give the run a new "
            f"name (train.init_from can start it from this one's weights).{self.remedy}"
        )

    def for_a_fork_of(self, parent: str) -> ConfigError:
        return ConfigError(
            f"A fork keeps its parent's model, optimizer and place in the data, but {self.changes}. To take "
            f"only the weights, submit a new run whose train.init_from is {parent}.{self.remedy}"
        )


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any], *, remedy: str = "") -> None:
    if changes := _changes(before, now):
        raise RefusedChange(_listed(changes), remedy)


def refuse_other_identity(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    refuse_changes(*_comparable(saved, now))


class Accepted(NamedTuple):
    """In words. Empty where nothing has changed."""

    data: str
    micro_batch: str


def accept_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], train: Train, files: str = ""
) -> Accepted:
    """What a resume may change. It refuses the rest. `files` tells which streamed ones have changed."""
    saved, now = _comparable(saved, now)
    changes = _changes(saved, now)
    data = {name: words for name, words in changes.items() if name.startswith(_DATA)}
    smaller = {
        name: changes[name] for name in changes if name.startswith(_MICRO_BATCH) and now[name] < saved[name]
    }
    accepted = (data if train.allow_new_data else {}) | ({} if train.bitwise else smaller)
    remedies = {
        f"{files} To go on with the new data, pass --set train.allow_new_data=true.": data,
        " Without train.bitwise, a smaller micro-batch is allowed.": smaller,
    }
    refuse_changes(
        *({name: facts[name] for name in facts if name not in accepted} for facts in (saved, now)),
        remedy="".join(words for words, some in remedies.items() if some.keys() - accepted.keys()),
    )
    return Accepted(_listed(data), _listed(smaller))


def _comparable(saved: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys are stored format. One that only this version, or only the saver's, knows is not compared."""

    def shared(facts: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
        return {name: facts[name] for name in facts if name in other or name.startswith(_ALWAYS)}

    return shared(saved, now), shared(now, saved)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    }


def _listed(changes: Mapping[str, str]) -> str:
    more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
    return "; ".join(list(changes.values())[:5]) + more


def settle_micro_batch(config: Config, saved: Mapping[str, Any] | None, most_workers: int) -> int:
    """The spec's micro-batch size, else the one that the run already has, else one per worker."""
    train = config.train
    if train.micro_batch_size:
        return train.micro_batch_size
    if saved:
        return int(saved["train.micro_batch_size"])
    return math.ceil(train.batch_size / most_workers)
