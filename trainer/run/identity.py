"""What must not change while a run is resumed, because the run would silently become another."""

import math
from collections.abc import Mapping
from typing import Any

from trainer.config import Config
from trainer.errors import ConfigError

LENGTH_OF = "the length of"
"""Starts a key that every version has for each source. So one that is absent means another mixture."""


def spec_identity(config: Config) -> dict[str, Any]:
    train = config.train
    return {
        "train.seed": train.seed,
        "train.batch_size": train.batch_size,
        "train.micro_batch_size": train.micro_batch_size,
        "train.drop_last": train.drop_last,
        "train.optimizer.name": train.optimizer.name,
    }


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]
    if changes:
        listed = "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if len(changes) > 5 else "")
        raise ConfigError(
            f"This would silently alter the run: {listed}. Undo the change, or give the run a new name "
            "(train.init_from can start it from this one's weights)."
        )


def refuse_other_identity(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """The keys are stored format. One that only this version, or only the saver's, knows is not compared."""
    names = {
        name for name in {**saved, **now} if (name in saved and name in now) or name.startswith(LENGTH_OF)
    }
    refuse_changes(*({name: facts[name] for name in facts if name in names} for facts in (saved, now)))


def settle_micro_batch(config: Config, saved: Mapping[str, Any] | None, most_workers: int) -> int:
    """The spec's micro-batch size, else the one that the run already has, else one per worker."""
    train = config.train
    if train.micro_batch_size:
        return train.micro_batch_size
    if saved:
        return int(saved["train.micro_batch_size"])
    return math.ceil(train.batch_size / most_workers)
