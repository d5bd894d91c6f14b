"""Keeps every module path of a release importable, with its names, and runnable with `python -m`.

Queued jobs, built images and users' programs hold these paths. When you move or rename something that was
released, add it to `MOVED`.
"""

import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any


class Now:
    """The module that took an old one's place, those that took some of its names, and renamed names."""

    def __init__(self, home: str, *others: str, **renamed: str) -> None:
        self.home, self._modules, self._renamed = home, (home, *others), renamed

    def give_old_names(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if name in self._renamed:
                return pkgutil.resolve_name(self._renamed[name])
            # `from package import module` asks here first, and must import nothing else.
            if not name.startswith("__") and not PathFinder.find_spec(name, vars(module).get("__path__", [])):
                for other in map(import_module, self._modules):
                    if name in vars(other):
                        return vars(other)[name]
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)

        vars(module).setdefault("__getattr__", find)


MOVED = {
    "components.agent": Now(
        "components.agent.node",
        "components.agent.workers",
        "components.agent.stopping",
        "components.agent.__main__",
    ),
    "components.budget": Now("components.lifecycle.budget"),
    "components.drill_notes": Now("components.worker.drill_notes"),
    "components.exit_codes": Now("components.lifecycle.exit_codes"),
    "components.lifeline": Now("components.lifecycle.lifeline"),
    "components.network": Now(
        "components.rendezvous.network", Pulse="components.rendezvous.network:LivenessServer"
    ),
    "components.process_group": Now(
        "components.worker.process_group",
        own_address="components.rendezvous.generation:Generation.own_address",
    ),
    "components.script.escort": Now("components.script.wrapper"),
    "components.torchrun_handler": Now("components.torchrun_handler.handler"),
    "components.warm": Now("components.worker.warm"),
    "components.worker": Now("components.worker.training", "components.worker.process"),
    "components.worker_process": Now(
        "components.agent.worker_process", Seat="components.worker.assignment:Assignment"
    ),
    "launcher.curves": Now("launcher.views.curves"),
    "launcher.discovery": Now("launcher.runs.discovery"),
    "launcher.display": Now("launcher.views.display"),
    "launcher.drill.faults": Now(
        "launcher.drill.faults",
        Blow="launcher.drill.faults:FaultResult",
        Striker="launcher.drill.faults:FaultInjector",
    ),
    "launcher.freezing.settings": Now("launcher.spec.sections.code"),
    "launcher.report": Now("launcher.views.report"),
    "launcher.report.charts": Now("launcher.views.report.charts"),
    "launcher.report.page": Now("launcher.views.report.page"),
    "launcher.report.previews": Now("launcher.views.report.previews"),
    "launcher.report.timeline": Now("launcher.views.report.timeline"),
    "launcher.runs": Now("launcher.runs.status", "launcher.runs.finding", "trainer.run.liveness"),
    "launcher.schedulers": Now(
        "launcher.schedulers", ENTRY_POINT_GROUP="trainer.config.reading.reader:SCHEDULER_PLUGINS"
    ),
    "launcher.schedulers.containers": Now(
        "launcher.schedulers.containers", is_on_s3="trainer.moved:_is_on_s3"
    ),
    "launcher.schedulers.local": Now("launcher.schedulers.local.scheduler"),
    "launcher.schedulers.slurm.deputy": Now("launcher.schedulers.slurm.watchdog"),
    "launcher.schedulers.slurm.steps": Now(
        "launcher.schedulers.slurm.steps",
        "launcher.schedulers.local.supervisor",
        "components.lifecycle.restarts",
        Deputies="launcher.schedulers.slurm.steps:Watchdogs",
    ),
    "launcher.schedulers.supervisor": Now("launcher.schedulers.local.supervisor"),
    "launcher.schema": Now("launcher.spec.schema"),
    "launcher.sections": Now("launcher.spec.sections"),
    "launcher.sections.docker": Now("launcher.spec.sections.docker"),
    "launcher.sections.kubernetes": Now("launcher.spec.sections.kubernetes"),
    "launcher.sections.ray": Now("launcher.spec.sections.ray"),
    "launcher.sections.slurm": Now("launcher.spec.sections.slurm"),
    "launcher.spec": Now("launcher.spec.model"),
    "launcher.starter": Now("launcher.spec.starter"),
    "launcher.submitting": Now("launcher.runs.submitting"),
    "launcher.torchx_app": Now("launcher.runs.torchx_app"),
    "launcher.waiting": Now("launcher.views.waiting"),
    "launcher.watching": Now("launcher.views.watching"),
    "trainer.allocator": Now("trainer.devices.allocator"),
    "trainer.bitwise": Now("trainer.distributed.bitwise"),
    "trainer.buffers": Now("trainer.training.buffers"),
    "trainer.checkpoint.catalog": Now("trainer.run.catalog"),
    "trainer.checkpoint.codec": Now("trainer.tensors.codec"),
    "trainer.checkpoint.shards": Now("trainer.tensors.shards"),
    "trainer.config.document": Now("trainer.config.reading.document"),
    "trainer.config.overrides": Now("trainer.config.reading.overrides"),
    "trainer.config.reader": Now("trainer.config.reading.reader"),
    "trainer.config.script": Now("trainer.config.script", with_stand_ins="builtins:dict"),
    "trainer.config.task_check": Now("trainer.config.reading.task_check"),
    "trainer.data": Now("trainer.data.loader", "trainer.data.sources", "trainer.tensors.batches"),
    "trainer.failures": Now("trainer.process.failures"),
    "trainer.gradients": Now("trainer.distributed.gradients"),
    "trainer.group": Now("trainer.distributed.group"),
    "trainer.job": Now("trainer.training.workload", Job="trainer.training.workload:Workload"),
    "trainer.checkpoint.weights": Now("trainer.checkpoint.weights", "trainer.offline.exporting"),
    "trainer.loading": Now("trainer.process.loading"),
    "trainer.loop": Now("trainer.loop.trainer"),
    "trainer.metrics": Now("trainer.reporting.metrics"),
    "trainer.metrics.collector": Now("trainer.reporting.metrics.collector"),
    "trainer.metrics.dials": Now("trainer.process.counters", Dials="trainer.process.counters:SharedCounters"),
    "trainer.metrics.endpoint": Now("trainer.reporting.metrics.endpoint"),
    "trainer.metrics.families": Now("trainer.reporting.metrics.families"),
    "trainer.metrics.hardware": Now("trainer.reporting.metrics.hardware"),
    "trainer.metrics.ledger": Now("trainer.reporting.timing.ledger"),
    "trainer.metrics.meter": Now("trainer.reporting.timing.meter"),
    "trainer.metrics.readings": Now("trainer.reporting.metrics.readings"),
    "trainer.metrics.server": Now("trainer.reporting.metrics.server"),
    "trainer.metrics.without_agent": Now(
        "trainer.reporting.metrics.without_agent",
        watched_vitals="trainer.reporting.metrics.without_agent:watched_status",
    ),
    "trainer.optim": Now("trainer.training.optimizers"),
    "trainer.plan": Now("trainer.data.plan"),
    "trainer.recipes.data.cache": Now("trainer.recipes.files.cache"),
    "trainer.recipes.data.folders": Now("trainer.recipes.files.folders"),
    "trainer.recipes.data.images": Now("trainer.recipes.files.decoding.images"),
    "trainer.recipes.data.manifest": Now("trainer.recipes.files.manifest"),
    "trainer.recipes.data.masks": Now("trainer.recipes.files.decoding.masks"),
    "trainer.recipes.data.samples": Now("trainer.recipes.files.samples"),
    "trainer.recipes.data.sets": Now("trainer.recipes.files.sets"),
    "trainer.recipes.data.survey": Now("trainer.recipes.files.survey"),
    "trainer.reporter": Now("trainer.reporting.reporter", "trainer.reporting.progress"),
    "trainer.run.presence": Now("trainer.run.liveness"),
    "trainer.run.publisher": Now("trainer.storage.publisher"),
    "trainer.run.retry": Now("trainer.storage.retry", patiently="trainer.storage.retry:retry_for"),
    "trainer.runtime": Now("trainer.devices.runtime"),
    "trainer.scoreboard": Now("trainer.training.scoreboard"),
    "trainer.seeds": Now("trainer.process.seeds"),
    "trainer.shadowing": Now("trainer.process.shadowing"),
    "trainer.standalone": Now(
        "trainer.standalone.training",
        "trainer.standalone.admission",
        "trainer.standalone.fitting",
        "trainer.distributed.engine_group",
    ),
    "trainer.offline": Now("trainer.offline", "trainer.offline.restoring", "trainer.offline.__main__"),
    "trainer.state": Now(
        "trainer.training.state", "trainer.training.saved.model", "trainer.training.saved.attributes"
    ),
    "trainer.step": Now("trainer.training.step", "trainer.training.passes.result"),
    "trainer.stop_signals": Now("trainer.process.stop_signals"),
    "trainer.storage.directory": Now("trainer.storage.directory.backend"),
    "trainer.storage.files": Now("trainer.storage.directory.files"),
    "trainer.storage.s3": Now("trainer.storage.s3.backend"),
    "trainer.storage.s3_connection": Now("trainer.storage.s3.connection"),
    "trainer.storage.s3_failures": Now("trainer.storage.s3.failures"),
    "trainer.storage.s3_object": Now("trainer.storage.s3.transfer"),
    "trainer.sync": Now("trainer.loop.sync"),
    "trainer.tally": Now("trainer.distributed.tally"),
    "trainer.validation": Now("trainer.training.validation"),
    "trainer.vitals": Now("trainer.process.status", Vitals="trainer.process.status:WorkerStatus"),
}


def _is_on_s3(spec: Any) -> bool:
    return bool(spec.storage.startswith("s3://"))


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # A folder with only a stale __pycache__ has no origin.
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        spec.loader = _WithOldNames(name, spec.origin)
        return spec


class _WithOldNames(SourceFileLoader):
    """For a path that still exists. A `__getattr__` in its source would hide misspelt imports from mypy."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        MOVED[self.name].give_old_names(module)


class _Alias:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Both paths give one module, so that what is set through either holds for both."""
        now = MOVED[module.__name__]
        sys.modules[module.__name__] = home = import_module(now.home)
        now.give_old_names(home)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        program = f"import runpy; runpy.run_module({MOVED[name].home!r}, run_name='__main__', alter_sys=True)"
        return compile(program, name, "exec")


def install() -> None:
    sys.meta_path.insert(0, Finder())
