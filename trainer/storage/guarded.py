"""A storage that asks before each change."""

from collections.abc import Callable, Iterable

from trainer.storage.base import Entry, Storage


class GuardedStorage(Storage):
    """`guard` gets the key that is about to change, from the root, and raises to forbid that."""

    def __init__(self, inner: Storage, guard: Callable[[str], None]) -> None:
        self._inner, self._guard = inner, guard
        self.url, self.metered = inner.url, inner.metered

    @property
    def refresh_seconds(self) -> float:
        return self._inner.refresh_seconds

    def child(self, name: str) -> Storage:
        return GuardedStorage(self._inner.child(name), lambda key: self._guard(f"{name}/{key}"))

    def read(self, key: str) -> bytes:
        return self._inner.read(key)

    def read_into(self, key: str, buffer: memoryview) -> int:
        return self._inner.read_into(key, buffer)

    def write(self, key: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        self._guard(key)
        self._inner.write(key, data, durable=durable)

    def create(self, key: str, data: bytes, *, durable: bool = True) -> bool:
        self._guard(key)
        return self._inner.create(key, data, durable=durable)

    def list(self, prefix: str = "") -> list[Entry]:
        return self._inner.list(prefix)

    def folders(self, prefix: str = "") -> tuple[str, ...]:
        return self._inner.folders(prefix)

    def delete(self, keys: Iterable[str]) -> None:
        if doomed := [*keys]:
            self._guard(doomed[0])
            self._inner.delete(doomed)

    def clear_unfinished(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        self._guard(prefix)
        self._inner.clear_unfinished(prefix, abandoned)

    def remedy_for_overwriting(self) -> str:
        return self._inner.remedy_for_overwriting()

    def impatient(self) -> Storage:
        return GuardedStorage(self._inner.impatient(), self._guard)
