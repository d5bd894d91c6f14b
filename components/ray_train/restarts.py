"""What runs in Ray Train's controller when it replaces the workers, which it does for every change."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train import UserCallback
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend

from components.lifecycle import budget
from components.ray_train import secrets, worker
from components.ray_train.interface import use_rays_interface
from trainer.errors import FatalError
from trainer.run.folder import Submission, open_submission
from trainer.run.records import Failure, Outcome
from trainer.storage import StorageError

_ANSWER_SECONDS = 10.0


@dataclass
class SavingTorchConfig(TorchConfig):
    """Lets the workers save before they are ended. Otherwise a resize goes back to a checkpoint."""

    grace_period: float = 120.0

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _SavingBackend


class _SavingBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(use_rays_interface)
        super().on_start(worker_group, backend_config)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """Leaves the process group alone: destroying a broken one can block, and the actors end anyway."""
        deadline, broken, saving = time.monotonic() + backend_config.grace_period, False, True
        while saving and time.monotonic() < deadline:
            calls = worker_group.execute_async(worker.wind_up, broken=broken)
            answered, silent = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
            states = [_state(call) for call in answered]
            broken = broken or bool(silent) or "out" in states
            saving = "training" in states
            time.sleep(0.1)


def _state(call: Any) -> worker.State:
    try:
        state: worker.State = ray.get(call)
    except RayError:
        return "out"
    return state


class FailureBudget(UserCallback):
    """Applies `recovery.max_failures`. Ray's own count knows no fatal error, and progress never resets it."""

    def __init__(self, run_url: str, number: int, environment: Mapping[str, str]) -> None:
        self._run_url, self._number, self._environment = run_url, number, dict(environment)
        self._failures: list[Failure] = []
        self._seen: set[Failure] = set()

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        os.environ.update(self._environment)
        secrets.unpack_into_environment()
        with contextlib.suppress(StorageError):
            submission = open_submission(self._run_url, self._number, patience=0)
            if not any(getattr(_cause(error), "preempted", False) for error in worker_exceptions.values()):
                self._charge(submission, worker_exceptions)
            if outcome := submission.outcome():
                raise FatalError(f"The run is over: {outcome.error or outcome.state}")  # This ends `fit`.

    def _charge(self, submission: Submission, errors: dict[int, Exception]) -> None:
        new = [failure for failure in submission.failures() if failure not in self._seen]
        self._seen.update(new)
        progress = submission.progress()
        step = progress.step if progress else None
        rank, error = min(errors.items())
        first = new[0] if new else Failure(kind="lost", message=f"A worker was lost: {error}", rank=rank)
        self._failures.append(first.replace(incident=f"try {len(self._failures)}", step=first.step or step))
        streak = budget.streak(self._failures)
        if len(streak) > submission.config.recovery.max_failures:
            submission.end(Outcome(state="failed", error=streak[0]))


def _cause(error: Exception) -> Exception:
    cause: Exception = getattr(error, "health_check_failure", error)
    return cause
