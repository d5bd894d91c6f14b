"""A scheduler's `state_dict` mixes settings with progress. Its state as it was built tells them apart."""

from collections.abc import Mapping
from typing import Any

from trainer.training.saved.values import differs, owned


class SchedulerSettings:
    def __init__(self, schedulers: Mapping[str, Any]) -> None:
        self._schedulers = schedulers
        self._as_built_here = {name: owned(one.state_dict()) for name, one in schedulers.items()}
        self.as_built: dict[str, Any] = self._as_built_here
        """Of the schedulers whose state this is, which may be an earlier submit's."""

    def renew(self) -> None:
        """Gives loaded schedulers the settings that this task has built them with."""
        for name in self._schedulers.keys() & self.as_built.keys():
            scheduler = self._schedulers[name]
            if differs(self._as_built_here[name], self.as_built[name]):
                state = _renewed(scheduler.state_dict(), self.as_built[name], self._as_built_here[name])
                scheduler.load_state_dict(state)
        self.as_built = self._as_built_here


def _renewed(loaded: Any, built_then: Any, built_now: Any) -> Any:
    if not differs(loaded, built_then):
        return owned(built_now)
    parts = (loaded, built_then, built_now)
    if all(isinstance(part, dict) for part in parts):
        shared = loaded.keys() & built_then.keys() & built_now.keys()
        return {**loaded, **{key: _renewed(*(part[key] for part in parts)) for key in shared}}
    if all(isinstance(part, list) and len(part) == len(loaded) for part in parts):
        return list(map(_renewed, *parts))
    return loaded
