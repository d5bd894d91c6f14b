"""What the run tells its streams. A task builds those itself, so it reaches them through the process."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainer.config.model import S3, Streaming
from trainer.process.status import WorkerStatus
from trainer.run.folder import Submission
from trainer.storage import Storage, open_storage

PREPARED = ".datasets"
"""A folder beside the runs. No run's name starts with a dot."""


@dataclass(frozen=True, eq=False)
class Settings:
    streaming: Streaming = field(default_factory=Streaming)
    s3: S3 = field(default_factory=S3.inherited)
    run_url: str | None = None
    submission: Submission | None = None
    status: WorkerStatus | None = None
    """A worker's. Without one, nobody waits for a store that is away."""
    _opened: dict[str, Storage] = field(default_factory=dict, init=False)

    def storage(self, url: str) -> Storage:
        """The same one each time, with its connections."""
        if url not in self._opened:
            self._opened.setdefault(url, open_storage(url, self.s3))  # Threads may race here.
        return self._opened[url]

    @property
    def places_for_prepared(self) -> list[str]:
        """In order of preference. A container or a role may be allowed nothing but its run's folder."""
        if self.streaming.prepared:
            return [self.streaming.prepared]
        if self.run_url:
            return [f"{self.run_url.rpartition('/')[0]}/{PREPARED}", f"{self.run_url}/{PREPARED}"]
        return [str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "elastic-launcher", PREPARED))]


_current = Settings()


def current() -> Settings:
    return _current


def use(settings: Settings) -> None:
    global _current
    _current = settings


def of_worker(submission: Submission, status: WorkerStatus | None) -> Settings:
    config = submission.task_config
    return Settings(config.streaming, config.s3, submission.run.url, submission, status)


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    before = current()
    use(settings)
    try:
        yield
    finally:
        use(before)
