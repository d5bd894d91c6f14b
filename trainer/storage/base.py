"""What a run needs from the place that holds its folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass


class StorageError(Exception):
    """The store failed or refused. The message names the location and the cause, and holds no secret."""

    is_passing = False
    """Whether the store is busy or away, so that waiting may help."""


class MissingObject(StorageError):
    """The store answered, and the key is not there."""


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    """Seconds since the epoch, by the store's clock."""


class Storage(ABC):
    """Objects under one root, by `/`-separated keys that cannot leave it.

    An object appears whole or not at all. Every method is thread-safe, gives up in bounded time, and fails
    only with `StorageError`; waiting out a long outage is the caller's decision.
    """

    url: str
    """An absolute path or `s3://bucket/prefix`, without a final slash."""
    metered = False
    """Whether each request may be billed, and each write kept as a version."""

    @property
    def refresh_seconds(self) -> float:
        """How often to rewrite what changes all the time, and to reread what is not urgent."""
        return 10.0 if self.metered else 1.0

    @abstractmethod
    def child(self, name: str) -> "Storage":
        """The storage rooted at a folder of this one."""

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_into(self, key: str, buffer: memoryview) -> int:
        """Fills `buffer` from the object's start, with no second copy, and returns the object's size.

        If that size is not the buffer's, the buffer's content is unspecified.
        """

    @abstractmethod
    def write(self, key: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        """Creates or replaces an object of any size, streaming from `data` without copying it.

        `durable=False` spares a directory the fsync, for what is soon written again.
        """

    @abstractmethod
    def create(self, key: str, data: bytes, *, durable: bool = True) -> bool:
        """Writes only if the key is absent. Of racing callers with different data, exactly one gets True.

        Also True if the key holds this very data, since a write whose answer was lost may have landed.
        """

    @abstractmethod
    def list(self, prefix: str = "") -> list[Entry]:
        """Every object below a folder, at any depth, sorted by key. Keys are relative to the root."""

    @abstractmethod
    def folders(self, prefix: str = "") -> tuple[str, ...]:
        """The sorted names of the folders directly in a folder. Some stores also list emptied ones."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Removes objects. A key that is already gone is no error."""

    @abstractmethod
    def clear_unfinished(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        """Frees what interrupted writes left below a folder, for the keys that `abandoned` accepts."""

    def delete_all(self) -> None:
        """Removes everything below the root, and the root itself where that is a thing."""
        self.clear_unfinished("", lambda _: True)
        self.delete(entry.key for entry in self.list())

    def remedy_for_overwriting(self) -> str:
        """What to tell a user whose store lets `create` replace an object."""
        return "use a file system that has hard links, or s3://"

    def impatient(self) -> "Storage":
        """This storage, giving up within seconds on a store that does not answer: for when a person waits."""
        return self
