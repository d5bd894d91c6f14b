"""A whole spec: the trainer's settings, and the keys that say where and how they run."""

from collections.abc import Sequence
from pathlib import Path

from launcher.freezing.settings import Code, Commands
from trainer.config.model import S3, Config
from trainer.config.reader import read_file
from trainer.config.section import Section
from trainer.config.tasks import split_task
from trainer.config.values import Location, RunName


class Spec(Config):
    """One training run, and where it runs."""

    # A key added here also belongs in the trainer's LAUNCHER_KEYS. Then run `python -m launcher.reference`.
    image: str | None = None
    """The container image, for schedulers that run one."""
    code: Code = Code()
    setup: Commands = ()
    """Shell commands that each node runs before its workers start, such as `pip install timm`."""

    @property
    def entry_file(self) -> Path | None:
        """The file that the workers run, unless the task is a module's or a recipe."""
        home, _ = split_task(self.task)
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
