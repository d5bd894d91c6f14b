"""One module per scheduler, imported only when it is used."""

from importlib import import_module
from typing import cast

from launcher.schedulers.base import Scheduler
from launcher.spec.plugins import installed_schedulers
from trainer.errors import ConfigError

BUILT_IN = {
    "local": "launcher.schedulers.local.scheduler:LocalScheduler",
    "docker": "launcher.schedulers.docker.scheduler:DockerScheduler",
    "kubernetes": "launcher.schedulers.kubernetes.scheduler:KubernetesScheduler",
    "slurm": "launcher.schedulers.slurm.scheduler:SlurmScheduler",
    "ray": "launcher.schedulers.ray.scheduler:RayScheduler",
}
_NOT_FOR_SUBMIT = {
    "standalone": "launcher.schedulers.standalone:StandaloneScheduler",
    "torchx": "launcher.schedulers.torchx:TorchXScheduler",
}


def is_for_submit(name: str) -> bool:
    return name not in _NOT_FOR_SUBMIT


def find_scheduler(name: str) -> Scheduler:
    if reference := (BUILT_IN | _NOT_FOR_SUBMIT).get(name):
        module, _, kind = reference.partition(":")
        return cast(Scheduler, getattr(import_module(module), kind)())
    installed = installed_schedulers()
    if name not in installed.names:
        raise ConfigError(
            f"There is no scheduler '{name}'. There are: {', '.join([*BUILT_IN, *installed.names])}."
        )
    return cast(Scheduler, installed[name].load()())
