"""Which node trained when, and what befell it."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.views.display import duration
from launcher.views.report.charts import Scale
from trainer.run.journal import Row
from trainer.run.records import Failure

WIDTH, LEFT, RIGHT = 1120, 130, 1100
ALL_WORKERS = "workers"
"""The lane for what befell no one node. A run without agents has no other."""
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_ORDERLY_ENDS = ("preempted", "cancelled", "succeeded")
_SIGNS_OF_LIFE = ("checkpoint", "recovered", "crash", "mended", "rolled-back", "balanced", *_ORDERLY_ENDS)
_MARKS = {"set-aside": "aside", "taken-back": "mended", "mended": "mended", "rolled-back": "failure"}


class Mark(NamedTuple):
    time: float
    kind: str
    text: str


@dataclass
class Lane:
    spans: list[tuple[float, float]] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    lanes: dict[str, Lane]
    checkpoints: list[Mark]
    x: Scale
    ticks: list[tuple[float, str]]


def timeline(
    events: Sequence[Row], row_times: Sequence[float], failures: Sequence[Failure], began: float
) -> Timeline:
    """`row_times` are those of all history rows ever written, also of steps that were later lost."""
    alive = sorted([*row_times, *(event["time"] for event in events if event["kind"] in _SIGNS_OF_LIFE)])
    groups = [event for event in events if event["kind"] == "group"] or _engine_groups(events, began)
    lanes: dict[str, Lane] = {}
    for group, following in zip(groups, [*groups[1:], None], strict=True):
        end = following["time"] if following else math.inf
        if not following or following.get("cause") == "started":
            # Nobody was left to record this group's end.
            end = max([group["time"], *alive[: bisect.bisect_left(alive, end)][-1:]])
        for node in dict.fromkeys(group["nodes"]):
            lanes.setdefault(node, Lane()).spans.append((group["time"], end))
            if following and following.get("cause") == "started":
                lanes[node].marks.append(_interruption(events, end))
        for node in {gone["node"] for gone in group.get("gone", ())}:
            kind = "left" if group["cause"] == "left" else "failure"
            lanes.setdefault(node, Lane()).marks.append(Mark(group["time"], kind, group["message"]))
    for failure in failures:
        lanes.setdefault(failure.node or ALL_WORKERS, Lane()).marks.append(
            Mark(failure.time, "failure", str(failure))
        )
    for event in events:
        if event["kind"] in _MARKS:
            lane = lanes.setdefault(event.get("node") or ALL_WORKERS, Lane())
            lane.marks.append(Mark(event["time"], _MARKS[event["kind"]], event["message"]))

    saves = [
        Mark(event["time"], "checkpoint", event["message"])
        for event in events
        if event["kind"] == "checkpoint"
    ]
    marks = [mark for lane in lanes.values() for mark in lane.marks]
    times = [began, *alive, *(group["time"] for group in groups), *(mark.time for mark in marks)]
    start, length = min(times), max(1.0, max(times) - min(times))
    x = Scale(start, start + length, LEFT, RIGHT)
    gap = next((gap for gap in _TICK_SECONDS if length / gap <= 10), 86400 * math.ceil(length / 864000))
    ticks = [(x(start + offset), duration(offset)) for offset in range(0, int(length) + 1, gap)]
    distinct_saves = list({round(x(save.time)): save for save in saves}.values())
    return Timeline(
        dict(sorted(lanes.items(), key=lambda item: (len(item[0]), item[0]))), distinct_saves, x, ticks
    )


def _engine_groups(events: Sequence[Row], began: float) -> list[Row]:
    starts = [began, *(event["time"] for event in events if event["kind"] == "restored")]
    return [{"time": start, "cause": "started", "nodes": [ALL_WORKERS]} for start in starts]


def _interruption(events: Sequence[Row], end: float) -> Mark:
    for event in events:
        if event["time"] == end and event["kind"] in _ORDERLY_ENDS:
            return Mark(end, "left", event["message"])
    return Mark(end, "failure", "No worker survived")
