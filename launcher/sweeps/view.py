"""How a sweep reads in a terminal, and as JSON."""

from collections import Counter
from typing import Any

from launcher.runs.comparison import order_of, ranked
from launcher.sweeps.folder import SweepStatus
from launcher.views import display
from launcher.views.comparison import state_of


def describe(sweep: SweepStatus) -> str:
    """The best trial comes first. The names tell the settings."""
    runs = [trial.run for trial in sweep.trials if trial.run]
    order = order_of(runs)
    places = {run.name: place for place, run in enumerate(ranked(runs, order))}
    rows = []
    for trial in sorted(sweep.trials, key=lambda trial: places.get(trial.name, len(places))):
        status = trial.run and trial.run.status
        best = status and order and status.best.get(order.score)
        rows.append(
            (
                trial.name,
                state_of(status) if status and status.state == trial.state else trial.state,
                display.steps(status) if status else "",
                display.scores({order.score: best.value}) if best and order else "",
                display.scores(status.validation) if status else "",
            )
        )
    counts = ", ".join(f"{count} {state}" for state, count in Counter(row[1] for row in rows).items())
    lines = [
        f"Sweep {sweep.name}: {sweep.state} on {sweep.scheduler} ({counts})",
        display.table(("TRIAL", "STATE", "STEP", "BEST", "LAST"), rows),
        *(f"{trial.name}: {trial.error}" for trial in sweep.trials if trial.error),
        *["No process is submitting the pending trials. Submit the sweep again."] * sweep.unattended,
    ]
    return display.printable("\n".join(lines))


def as_json(sweep: SweepStatus) -> dict[str, Any]:
    never_run: dict[str, Any] = {"step": 0, "stopped_early": False, "validation": {}, "best": {}}
    trials = [
        (trial.run.as_json() if trial.run else never_run) | trial.model_dump(exclude={"run"})
        for trial in sweep.trials
    ]
    return sweep.model_dump(exclude={"trials"}) | {"trials": trials}
