"""How runs read in a terminal. Everything is plain text, so nothing of a user's is taken for markup."""

import re
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

from launcher.runs.status import RunStatus
from trainer.run.journal import Row
from trainer.run.records import Profile

_NEXT_LINE = "\n" + " " * 11


def describe(status: RunStatus) -> str:
    """The first real error leads, since that is what one came for."""
    lines = []
    if error := status.refusal or status.error:
        lines += [f"Error: {error}", *([error.traceback.rstrip()] if error.traceback else []), ""]
    activity = status.activity if status.state == "running" and status.activity != "training" else None
    note = activity or ("stopped early" if status.stopped_early else "requeued" if status.requeued else None)
    best = ", ".join(f"{name} {best.value:.4g} at step {best.step}" for name, best in status.best.items())
    age = status.checkpoint_age
    running = status.state == "running"
    facts = {
        "run": status.url,
        "state": f"{status.state}{f' ({note})' if note else ''} on {status.scheduler}",
        "forked": status.parent and f"from {status.parent.url} at step {status.parent.step}",
        "resume": status.refusal and "refused, which left the run as it was",
        "stale": staleness(status),
        "reason": status.reason,
        "step": steps(status),
        "workers": status.world_size or None,
        "device": status.device and f"{status.device}, {status.precision}",
        "loss": None if status.loss is None else f"{status.loss:.4g}",
        "speed": speed(status) if running else None,
        "goodput": goodput(status),
        "validation": scores(status.validation),
        "best": best,
        "checkpoint": None if age is None else f"step {status.checkpoint_step}, {duration(age)} ago",
        "storage": status.storage_error,
        "set aside": _NEXT_LINE.join(map(str, status.bad_nodes)),
        "damaged": _NEXT_LINE.join(status.damaged_records),
    }
    return printable("\n".join([*lines, *(f"{name:<11}{value}" for name, value in facts.items() if value)]))


def steps(status: RunStatus) -> str:
    if status.is_script:
        return ""
    count = f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
    return f"{count} (stale)" if status.stale else count


def staleness(status: RunStatus) -> str:
    return f"The run has reported nothing for {duration(time.time() - status.time)}." if status.stale else ""


def speed(status: RunStatus) -> str:
    if status.samples_per_second is None or status.seconds_left is None:
        return ""
    return ", ".join([*status.speeds(), f"{duration(status.seconds_left)} left"])


def goodput(status: RunStatus) -> str:
    if not (ledger := status.ledger):
        return ""
    share = f"{ledger.goodput():.0%} of {duration(sum(ledger.seconds.values()))}"
    recoveries = sum(ledger.recoveries.values())
    return f"{share} (recoveries: {recoveries}, steps redone: {ledger.steps_redone})" if recoveries else share


def scores(values: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {'nan' if value is None else f'{value:.4g}'}" for name, value in values.items())


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h {minute:02d}m" if hours else f"{minute}m {second:02d}s" if minute else f"{second}s"


def log_line(row: Row) -> str:
    return printable(f"{datetime.fromtimestamp(row['time']):%H:%M:%S} [{row['source']}] {row['text']}")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return printable("\n".join(line.rstrip() for line in padded))


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def operators(profile: Profile, most: int) -> str:
    """By their own time, on the device if there is one."""
    on_device = any(one.device_seconds for one in profile.operators)
    rows = [
        (
            shortened(one.name, 60),
            f"{one.calls / profile.steps:.4g}",
            f"{1000 * one.cpu_seconds / profile.steps:.3f}",
            *[f"{1000 * one.device_seconds / profile.steps:.3f}"] * on_device,
            f"{(one.device_seconds if on_device else one.cpu_seconds) / profile.seconds:.1%}",
        )
        for one in profile.operators[:most]
    ]
    return table(("OPERATOR", "CALLS/STEP", "CPU MS/STEP", *["GPU MS/STEP"] * on_device, "OF THE TIME"), rows)


def printable(text: str) -> str:
    """Without escape sequences and other control characters."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
