"""A whole spec: the trainer's settings, and the keys that say where and how they run."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from launcher.spec.plugins import with_plugin_sections
from launcher.spec.sections.code import Code, Commands
from launcher.spec.sections.docker import DockerSettings
from launcher.spec.sections.kubernetes import KubernetesSettings
from launcher.spec.sections.ray import RaySettings
from launcher.spec.sections.slurm import SlurmSettings
from launcher.spec.sections.sweep import Sweep
from trainer.config.model import (
    S3,
    Checkpoint,
    Config,
    Logging,
    RunConfig,
    Streaming,
    TaskName,
    Train,
    Validation,
)
from trainer.config.reading.composing import compose
from trainer.config.reading.reader import read_file
from trainer.config.script import TASK_KEYS, Script, ScriptConfig
from trainer.config.section import Inside, Section
from trainer.config.values import Arguments, Location, RunName, is_url
from trainer.run.folder import SWEEPS

S = TypeVar("S", bound=Section)


def _needs_task_or_script(schema: dict[str, Any]) -> None:
    """What a base or a sweep may supply is not required of the file itself."""
    choices = (["name", "task", "train"], ["name", "script"], ["extends"], ["sweep"])
    schema["anyOf"] = [{"required": keys} for keys in choices]
    del schema["required"]


class Spec(RunConfig):
    """One training run, and where it runs. It has either `task` and `train`, or `script`."""

    model_config = ConfigDict(json_schema_extra=_needs_task_or_script)

    script: Script | None = None
    """In place of `task` and `train`: a torchrun script with its arguments. See [scripts.md](scripts.md)."""
    task: TaskName | None = Field(default=None, validate_default=True)
    """`file.py:Class` beside the spec, `module:Class`, or a built-in recipe's name."""
    args: Arguments = Field(default={})
    """Keyword arguments of the task."""
    train: Train | None = Field(default=None, validate_default=True)
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()
    streaming: Streaming = Streaming()

    # A key added here also belongs in the trainer's LAUNCHER_KEYS. Then run `make reference`.
    extends: str | tuple[str, ...] | None = None
    """A base spec, or a list of them. Mappings merge, and the rest replaces. See [above](#base-specs)."""
    sweep: Sweep | None = None
    image: str | None = None
    """The container image, for schedulers that run one."""
    code: Code = Code()
    setup: Commands = ()
    """Shell commands that each node runs before its workers start, such as `pip install timm`."""
    kubernetes: KubernetesSettings = KubernetesSettings()
    docker: DockerSettings = DockerSettings()
    slurm: SlurmSettings = SlurmSettings()
    ray: RaySettings = RaySettings()

    @classmethod
    def for_keys(cls, keys: Collection[str]) -> type[Self]:
        return with_plugin_sections(cls, set(keys) - cls.model_fields.keys())

    @model_validator(mode="before")
    @classmethod
    def _script_has_no_task_keys(cls, values: Any) -> Any:
        has_script = isinstance(values, dict) and values.get("script") is not None
        if has_script and (unread := [key for key in TASK_KEYS if key in values]):
            cause = "cannot go with `script`, which takes its settings as arguments; remove one of the two"
            raise Inside({(key,): cause for key in unread})
        return values

    @field_validator("task", "train")
    @classmethod
    def _is_needed_without_a_script(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None and info.data.get("script", "given, but faulty") is None:
            raise PydanticKnownError("missing")
        return value

    @property
    def shards(self) -> int:
        return self.train.shards if self.train else 1

    def stored(self) -> dict[str, Any]:
        left_out = ("extends", "sweep", *(TASK_KEYS if self.script else ()))
        return {key: value for key, value in super().stored().items() if key not in left_out}

    def as_given(self) -> dict[str, Any]:
        """The keys that were set, to be shown. Of a secret, it has only the name."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude={"sweep"})
        if self.env:
            given["env"] |= dict.fromkeys(self.secrets().keys() & self.env.keys(), "***")
        if self.notify.webhook:
            given["notify"] = {"webhook": "***"}
        return given

    def folders(self) -> list[str]:
        """Those in a directory storage that the nodes write to, which a container must have mounted."""
        shared = [f"{self.storage.rstrip('/')}/{SWEEPS}"] if self.sweep and self.sweep.halving else []
        return [] if is_url(self.storage) else [self.run_url, *shared]

    def config(self) -> Config | ScriptConfig:
        """The part that a node reads."""
        kind = ScriptConfig if self.script else Config
        given = self.model_fields_set & kind.model_fields.keys()
        return kind.model_construct(given, **{name: getattr(self, name) for name in kind.model_fields})

    def with_config(self, config: RunConfig) -> Self:
        return self.model_copy(update={name: getattr(config, name) for name in config.model_fields_set})

    def section(self, kind: type[S]) -> S:
        """A plug-in's own section, with its defaults if the spec leaves it out."""
        return next((value for _, value in self if isinstance(value, kind)), None) or kind()

    @property
    def entry_file(self) -> Path | None:
        return self.config().entry_file


class _StorageAddress(Section):
    storage: Location
    s3: S3 = S3()


class _RunAddress(_StorageAddress):
    name: RunName


def load_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Reads a spec file and applies `--set` values. A `ConfigError` lists everything that is wrong."""
    return read_file(Spec, path, overrides)


def locate_run(path: Path, overrides: Sequence[str] = ()) -> tuple[str, S3]:
    """The run's URL and how to reach it. Reads no other key, so mistakes elsewhere never hide a run."""
    address = read_file(_RunAddress, path, overrides, partial=True)
    return RunConfig.model_construct(None, **dict(address)).run_url, address.s3


def locate_storage(path: Path) -> tuple[str, S3]:
    """Also for a base spec, which may have no name."""
    address = read_file(_StorageAddress, path, partial=True)
    return address.storage, address.s3


def is_sweep(path: Path, overrides: Sequence[str] = ()) -> bool:
    return compose(Spec, path, overrides).is_sweep
