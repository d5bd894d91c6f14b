"""How far and how fast a run is, gathered into the record that `launcher status` shows."""

from collections.abc import Sequence

from trainer.checkpoint.saver import Saver
from trainer.distributed.group import Group
from trainer.reporting.timing.meter import Meter
from trainer.reporting.timing.speed import Speed
from trainer.run.journal import finite_or_none
from trainer.run.records import Activity, BestScore, Progress
from trainer.training.passes.result import StepResult
from trainer.training.state import TrainState
from trainer.training.workload import Workload

SPEED_WINDOW_STEPS = 200


class ProgressTracker:
    def __init__(self, workload: Workload, state: TrainState, saver: Saver, meter: Meter) -> None:
        self._workload, self._state, self._saver, self._meter = workload, state, saver, meter
        self._group = Group()
        given = workload.config.metrics.flops_per_sample
        self.flops_per_sample: dict[str, float | None] = dict.fromkeys(
            workload.plan.sources if given else (), given
        )
        """By source. None if counting has failed."""
        self._speed = Speed(SPEED_WINDOW_STEPS, self.flops_per_sample, counts_tokens=workload.counts_itself)
        self._loss: float | None = None
        self.device: str | None = None
        self.activity: Activity = "training"

    def attach(self, group: Group) -> None:
        self._group = group
        self.activity = "training" if group.enough else "waiting for nodes"
        self._speed.clear()

    def set_devices(self, devices: Sequence[tuple[str, float | None]]) -> None:
        """Takes each member's name and peak rate in TFLOP/s."""
        peaks = [peak or 0.0 for _, peak in devices]
        self._speed.peak_flops = 1e12 * sum(peaks) if all(peaks) else None
        self.device = " + ".join(sorted({name for name, _ in devices}))

    def needs_flops_of(self, source: str) -> bool:
        return self._group.rank == 0 and bool(self._speed.peak_flops) and source not in self.flops_per_sample

    def stepped(self, result: StepResult) -> None:
        self._speed.add(result.seconds, result.plan.source, result.plan.samples, result.count)
        of_phases = [mean for name, mean in result.terms.items() if name.endswith("/loss")]
        self._loss = result.terms.get("loss", sum(of_phases) if of_phases else self._loss)

    def now(self) -> Progress:
        state, total, saver = self._state, self._workload.total_steps, self._saver
        return Progress.model_validate(
            {
                "activity": self.activity,
                "step": state.step,
                "total_steps": total,
                "samples": self._workload.plan.samples_after(state.step),
                "world_size": self._group.size,
                "generation": self._group.generation,
                "loss": self._loss,
                "device": self.device,
                "precision": self._workload.runtime.precision,
                **self._speed.figures(steps_left=total - state.step),
                "validation": finite_or_none(state.board.scores),
                "best": {
                    name: BestScore(value=value, step=at) for name, (value, at) in state.board.best.items()
                },
                "stopped_early": state.board.stopped_early,
                "checkpoint_step": saver.committed[0] if saver.committed_at else None,
                "checkpoint_time": saver.committed_at,
                "storage_error": saver.storage_error,
                "ledger": self._meter.ledger(),
            }
        )
