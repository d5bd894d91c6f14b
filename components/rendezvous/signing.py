"""The key that only a submission's own nodes have, and a c10d store in which only what they signed counts.

Anyone who reaches the store can list, change and delete its entries. So an entry's name cannot be guessed
before it is written, a reader skips every line without a signature, and a writer puts back what has gone.
"""

import hmac
import secrets
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from trainer.run.folder import DamagedRecord, RunFolder
from trainer.storage import MissingObject

_DIGITS = 64
"""Of a key, and of a signature."""


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def derive(self, purpose: str) -> "Key":
        """What one purpose's key has signed is worthless for any other."""
        return Key(hmac.digest(self._secret, b"purpose " + purpose.encode(), "sha256"))

    def sign(self, message: bytes) -> bytes:
        """The message, after its signature."""
        return hmac.digest(self._secret, b"message " + message, "sha256").hex().encode() + message

    def verify(self, signed: bytes) -> bytes | None:
        """The message, unless it is forged."""
        message = signed[_DIGITS:]
        return message if hmac.compare_digest(signed, self.sign(message)) else None


def fetch_key(run: RunFolder, submission: int) -> Key:
    """Whoever first needs it makes it. Plain torchrun has no submission, and gives 0."""
    name = f"submissions/{submission:06d}/key" if submission else "key"
    try:
        secret = run.storage.read(name)
    except MissingObject:
        run.storage.create(name, secrets.token_hex(_DIGITS // 2).encode())
        secret = run.storage.read(name)
    if len(secret) != _DIGITS:
        raise DamagedRecord(f"{run.url}/{name} is damaged: it is no key")
    return Key(secret)


Written = dict[str, tuple[bytes, bool]]
"""By name, the last line that a member wrote there, and whether it was appended."""


class SignedStore:
    """One connection to a store. Values hold no line break. A member's connections share `written`."""

    def __init__(self, store: Any, key: Key, written: Written) -> None:
        self.raw, self._key, self._written = store, key, written
        self._entries: dict[str, tuple[str, Key]] = {}
        self._read: dict[str, dict[bytes, bytes]] = {}

    def set(self, name: str, value: bytes) -> None:
        self.raw.set(self._entry(name)[0], self._line(name, value, appended=False))

    def append(self, name: str, value: bytes) -> None:
        self.raw.append(self._entry(name)[0], self._line(name, value, appended=True))

    def first(self, name: str) -> bytes | None:
        return next(self._verified(name, self._fetch(name)), None)

    def get(self, name: str, timeout: timedelta | None = None) -> bytes:
        """Waits for a first value."""
        started, pause = time.monotonic(), 0.002
        while True:
            self.raw.wait([self._entry(name)[0]], *([timeout] if timeout else []))
            if (value := self.first(name)) is not None:
                return value
            if timeout and time.monotonic() - started > timeout.total_seconds():
                raise RuntimeError(f"the store's {name} is forged")
            time.sleep(pause := min(2 * pause, 0.1))

    def read_all(self, name: str) -> list[bytes]:
        """Each value that this connection has ever found there, once and in order."""
        known, key = self._read.setdefault(name, {}), self._entry(name)[1]
        for line in self._fetch(name).split(b"\n"):
            if line and line not in known and (value := key.verify(line)) is not None:
                known[line] = value
        return list(known.values())

    def restore(self) -> None:
        """Writes again what someone has removed."""
        for name, (line, appended) in list(self._written.items()):
            if line not in (data := self._fetch(name)) and (appended or not any(self._verified(name, data))):
                self.raw.append(self._entry(name)[0], line)

    def _entry(self, name: str) -> tuple[str, Key]:
        """Its name in the store, and the key of its values."""
        if name not in self._entries:
            secret_name = f"{name}/{self._key.sign(name.encode())[:32].decode()}"
            self._entries[name] = secret_name, self._key.derive(name)
        return self._entries[name]

    def _line(self, name: str, value: bytes, *, appended: bool) -> bytes:
        line = b"\n" + self._entry(name)[1].sign(value) + b"\n"
        self._written[name] = line, appended
        return line

    def _fetch(self, name: str) -> bytes:
        # This changes nothing, and unlike `get` does not wait for an entry that is absent.
        return bytes(self.raw.compare_set(self._entry(name)[0], "-", "-"))

    def _verified(self, name: str, data: bytes) -> Iterator[bytes]:
        values = map(self._entry(name)[1].verify, filter(None, data.split(b"\n")))
        return (value for value in values if value is not None)
