"""A whole spec: the trainer's settings, and the keys that say where and how they run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, model_validator

from launcher.freezing.settings import Code, Commands
from launcher.sections.docker import DockerSettings
from launcher.sections.kubernetes import KubernetesSettings
from launcher.sections.ray import RaySettings
from launcher.sections.slurm import SlurmSettings
from trainer.config.model import S3, Config
from trainer.config.reader import read_file
from trainer.config.script import TASK_KEYS, Script, with_stand_ins
from trainer.config.section import Inside, Section
from trainer.config.tasks import split_task
from trainer.config.values import Location, RunName


def _needs_task_or_script(schema: dict[str, Any]) -> None:
    schema["required"] = ["name"]
    schema["anyOf"] = [{"required": ["task", "train"]}, {"required": ["script"]}]


class Spec(Config):
    """One training run, and where it runs."""

    model_config = ConfigDict(json_schema_extra=_needs_task_or_script)

    # A key added here also belongs in the trainer's LAUNCHER_KEYS. Then run `python -m launcher.reference`.
    image: str | None = None
    """The container image, for schedulers that run one."""
    script: Script | None = None
    """In place of `task` and `train`: a torchrun script with its arguments. See [scripts.md](scripts.md)."""
    code: Code = Code()
    setup: Commands = ()
    """Shell commands that each node runs before its workers start, such as `pip install timm`."""
    kubernetes: KubernetesSettings = KubernetesSettings()
    docker: DockerSettings = DockerSettings()
    slurm: SlurmSettings = SlurmSettings()
    ray: RaySettings = RaySettings()

    @model_validator(mode="before")
    @classmethod
    def _has_task_or_script(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("script") is None:
            return values
        if unread := [key for key in TASK_KEYS if key in values]:
            cause = "cannot go with `script`, which takes its settings as arguments; remove one of the two"
            raise Inside({(key,): cause for key in unread})
        return with_stand_ins(values)

    def stored(self) -> dict[str, Any]:
        return {
            key: value for key, value in super().stored().items() if not (self.script and key in TASK_KEYS)
        }

    @property
    def entry_file(self) -> Path | None:
        """The file that the workers run, unless the task is a module's or a recipe."""
        home = self.script[0] if self.script else split_task(self.task)[0]
        return Path(home) if home.endswith(".py") else None

    def config(self) -> Config:
        """The part that the trainer reads."""
        given = self.model_fields_set & Config.model_fields.keys()
        return Config.model_construct(given, **{name: getattr(self, name) for name in Config.model_fields})


class _RunAddress(Section):
    name: RunName
    storage: Location
    s3: S3 = S3()


def load_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Reads a spec file and applies `--set` values. A `ConfigError` lists everything that is wrong."""
    return read_file(Spec, path, overrides)


def locate_run(path: Path, overrides: Sequence[str] = ()) -> tuple[str, S3]:
    """The run's URL and how to reach it. Reads no other key, so mistakes elsewhere never hide a run."""
    address = read_file(_RunAddress, path, overrides, partial=True)
    return Config.model_construct(None, **dict(address)).run_url, address.s3
