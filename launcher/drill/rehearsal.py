"""Shortens a spec, runs it twice in scratch storage, and compares the results."""

import itertools
import json
import math
import random
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from components.worker import drill_notes
from launcher.drill.faults import AILMENTS, FLIPS, STEPS_PER_AILMENT, DrillFailed, FaultInjector, FaultResult
from launcher.runs import submitting
from launcher.runs.status import RunStatus
from launcher.schedulers.local.scheduler import LocalScheduler
from launcher.spec.model import Spec
from launcher.views.waiting import follow
from trainer.errors import ConfigError, FatalError
from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.journal import Follower

STEPS_PER_FAULT = 6
VALIDATION_SAMPLES = 64


@dataclass(frozen=True)
class Findings:
    steps: int
    bitwise: bool
    blows: list[FaultResult]
    identical: bool
    largest_difference: float
    """Of the weights."""
    differing: list[str]
    """Paths in the saved state, and under `scores`."""
    device: str | None = None
    error: str | None = None
    """What the disturbed run found wrong by itself, and ended the drill early."""

    @property
    def passed(self) -> bool:
        """Only the death of all at once, or a flipped bit, may cost steps."""
        lost = any(blow.steps_lost for blow in self.blows if blow.fault not in ("kill-all", *FLIPS))
        missed = any(not blow.found for blow in self.blows if blow.fault in ("bad-node", *FLIPS))
        return not (lost or missed or self.error) and (self.identical or not self.bitwise)


class _Quiet(LocalScheduler):
    """For the calm run. Its warnings are of its single replica, or come again with the disturbed run."""

    def tell_user(self, text: str, *, warning: bool = True) -> None:
        pass


def choose_faults(kinds: Sequence[str], count: int, seed: int) -> list[str]:
    """Each kind once before any comes again."""
    shuffler = random.Random(seed)
    rounds = (shuffler.sample(kinds, len(kinds)) for _ in range(math.ceil(count / len(kinds))))
    return [fault for faults in rounds for fault in faults][:count]


def gpus_for(spec: Spec, nodes: int) -> list[str]:
    """One for each node, if the spec wants any and the box has some. Where they are too few, nodes share."""
    present = LocalScheduler().local_gpus() if spec.resources.gpus else []
    return list(itertools.islice(itertools.cycle(present), nodes))


def drill(
    spec: Spec,
    workdir: Path,
    faults: Sequence[str],
    *,
    nodes: int,
    seed: int,
    tell: Callable[[FaultResult], None],
) -> Findings:
    lengths = (STEPS_PER_AILMENT if fault in AILMENTS else STEPS_PER_FAULT for fault in faults)
    starts = list(itertools.accumulate(lengths, initial=STEPS_PER_FAULT))
    steps, gpus = starts[-1] + STEPS_PER_FAULT, gpus_for(spec, nodes)
    with tempfile.TemporaryDirectory(prefix="launcher-drill-", ignore_cleanup_errors=True) as scratch:
        values: dict[str, Any] = _shortened(spec, steps, nodes) | {"storage": scratch}
        values["resources"] = {"nodes": f"1-{nodes}", "gpus": int(bool(gpus))}
        calm = values | {"name": "calm", "resources": values["resources"] | {"nodes": spec.shards}}
        reference = _finish(*_start(calm, workdir, _Quiet(gpus)))

        notes = drill_notes.DrillNotes(Path(scratch))
        notes.allow(0)
        disturbed = values | {"name": "disturbed", "env": values["env"] | {drill_notes.VARIABLE: scratch}}
        if "flip-gradient" in faults:
            disturbed["recovery"] = values["recovery"] | {"audit_every": "1 step"}
        submission, scheduler = _start(disturbed, workdir, LocalScheduler(gpus))
        injector, blows = FaultInjector(submission, notes, seed), []
        bitwise = values["train"]["bitwise"]
        try:
            for fault, start in zip(faults, starts, strict=False):
                blows.append(injector.inject(fault, at_step=start))
                tell(blows[-1])
            # While one worker survives, it may carry along state that no checkpoint holds.
            injector.inject("kill-all", at_step=starts[-1])
            notes.allow(steps + 1)
            urls = (reference.url, _finish(submission, scheduler, injector.refuse_false_alarms).url)
        except DrillFailed as error:
            submitting.cancel(submission, scheduler)
            differing = [error.finding] * bool(error.finding)
            return Findings(steps, bitwise, blows, False, 0.0, differing, reference.device, str(error))
        command = [*PYTHON, "-m", "trainer.checkpoint.compare", *urls]
        comparison = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return Findings(steps, bitwise, blows, device=reference.device, **comparison)


def _shortened(spec: Spec, steps: int, nodes: int) -> dict[str, Any]:
    """A few steps on nodes of one worker, with warm-up, validations and saves among them."""
    values, train = spec.stored(), spec.train
    if train is None:
        raise ConfigError("A drill needs a task. A script has none of the promises that it checks.")
    per_worker = math.ceil(train.batch_size / max(nodes, spec.resources.most_workers))
    values["env"] = dict(spec.env)
    values["train"] |= {
        "duration": f"{steps} steps",
        "micro_batch_size": train.micro_batch_size or per_worker,
        "bitwise": not train.compile,
        "cudnn_benchmark": False,
        "balance": None,
        "schedule": values["train"]["schedule"]
        | {key: getattr(train.schedule, key) and "25%" for key in ("warmup", "decay")},
    }
    values["validation"] |= {
        "every": f"{2 * STEPS_PER_FAULT + 1} steps",
        "max_samples": min(spec.validation.max_samples or VALIDATION_SAMPLES, VALIDATION_SAMPLES),
        "early_stop": None,
    }
    values["checkpoint"] = {"every": f"{STEPS_PER_FAULT - 1} steps"}
    values["recovery"] |= {"max_failures": steps}
    values["logging"] = {}
    return values


def _start(
    values: dict[str, Any], workdir: Path, scheduler: LocalScheduler
) -> tuple[Submission, LocalScheduler]:
    """Attached, so the run's processes end with this one."""
    spec = Spec.for_keys(values).model_validate(values)
    submission = submitting.submit(spec, workdir, "local", scheduler, attached=True)
    assert submission
    return submission, scheduler


def _finish(
    submission: Submission, scheduler: LocalScheduler, check: Callable[[], None] = lambda: None
) -> RunStatus:
    status = follow(submission, scheduler, Follower(submission.run.storage, "logs"), lambda *_: None)
    check()
    if status.state != "succeeded":
        trace = status.error.traceback if status.error else None
        raise FatalError(f"{trace or ''}The {status.name} run {status.state}: {status.error}")
    return status
