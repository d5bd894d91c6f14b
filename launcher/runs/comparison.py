"""Several runs side by side: their scores, their order, and the settings in which they differ."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.runs import settings
from launcher.runs.status import RunStatus, run_status
from trainer.config import Config
from trainer.config.problems import suggest
from trainer.errors import ConfigError, FatalError
from trainer.run.folder import RunFolder
from trainer.run.records import Parent, Record
from trainer.storage import Storage, StorageError
from trainer.storage.parallel import parallel_map

_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(?<![a-z])(ppl|r?mse|mae|[wc]er|fid|lpips|hd95)", re.I)
"""For a score that no run tracks, and so gives no `mode` for."""


class Compared(Record):
    status: RunStatus
    settings: settings.Settings
    modes: dict[str, str]
    """Which way each tracked score is better."""
    code: str | None
    parent: Parent | None
    sweep: str | None

    @property
    def name(self) -> str:
        return self.status.name

    def has_parents_best(self, score: str) -> bool:
        return self.parent is not None and self.status.best[score].step <= self.parent.step

    def as_json(self) -> dict[str, Any]:
        shown = {"name", "url", "state", "step", "stopped_early", "validation", "best"}
        return self.status.model_dump(include=shown) | self.model_dump(include={"settings", "code", "parent"})


class Order(NamedTuple):
    score: str
    mode: str


def folders_in(storage: Storage) -> list[RunFolder]:
    return [RunFolder(storage.child(name)) for name in storage.folders() if not name.startswith(".")]


def read_runs(folders: Sequence[RunFolder]) -> list[Compared]:
    """Those that have been submitted, with all their settings. An unreadable one hides no other."""

    def read(run: RunFolder) -> Compared | None:
        try:
            if (submission := run.latest_submission()) is None:
                return None
            submission = submission.unless_refused()
            status, record = run_status(submission), submission.record
            config = submission.config
        except (FatalError, StorageError, ValueError) as error:
            print(error, file=sys.stderr)
            return None
        return Compared(
            status=status,
            settings=settings.settings_of(submission),
            modes={one.metric: one.mode for one in config.validation.best}
            if isinstance(config, Config)
            else {},
            code=record.code and record.code.digest,
            parent=record.parent,
            sweep=record.trial and record.trial.sweep,
        )

    # Threads hide a bucket's latency. On a disk they only fight for the interpreter.
    threads = 16 if any(run.storage.metered for run in folders) else 1
    return list(filter(None, parallel_map(read, folders, threads)))


def with_differing_settings(runs: Sequence[Compared]) -> list[Compared]:
    differing = settings.differing([run.settings for run in runs])
    return [run.replace(settings=own) for run, own in zip(runs, differing, strict=True)]


def among_their_task(runs: Sequence[Compared]) -> list[Compared]:
    """Each with the settings in which it differs from other runs of its task or script."""
    groups: dict[str, list[Compared]] = {}
    for run in runs:
        groups.setdefault(run.settings.get("task") or "", []).append(run)
    narrowed = {run.status.url: run for group in groups.values() for run in with_differing_settings(group)}
    return [narrowed[run.status.url] for run in runs]


def order_of(runs: Sequence[Compared], wanted: str | None = None) -> Order | None:
    """`wanted` is `SCORE`, `SCORE:min` or `SCORE:max`. Default: the first tracked score, else the loss."""
    modes = {name: mode for run in reversed(runs) for name, mode in run.modes.items()}
    scores = list(dict.fromkeys(name for run in runs for name in (*run.modes, *run.status.validation)))
    score, _, mode = (wanted or "").rpartition(":")
    if mode not in ("min", "max"):
        score, mode = wanted or "", ""
    if wanted and score not in scores:
        advice = suggest(score, scores, f"they have {', '.join(scores) or 'none yet'}.")
        raise ConfigError(f"No run has the score {score!r}; {advice}")
    score = score or next(
        iter([*(name for name in scores if name in modes), *{"loss"} & {*scores}, *scores]), ""
    )
    guess = "min" if _LOWER_IS_BETTER.search(score) else "max"
    return Order(score, mode or modes.get(score, guess)) if score else None


def ranked(runs: Sequence[Compared], order: Order | None) -> list[Compared]:
    """By each run's own best value where it has tracked one, else by its last. Those with none come last."""

    def badness(run: Compared) -> float:
        assert order
        is_tracked = run.modes.get(order.score) == order.mode and order.score in run.status.best
        is_tracked = is_tracked and not run.has_parents_best(order.score)
        value = run.status.best[order.score].value if is_tracked else run.status.validation.get(order.score)
        return math.inf if value is None else value if order.mode == "min" else -value

    return sorted(runs, key=badness) if order else list(runs)
