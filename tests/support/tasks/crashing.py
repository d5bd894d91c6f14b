"""The probe, in a run whose workers all die at one storage operation of a save."""

import itertools
import os
import signal
import threading

from tests.support.tasks.probe import Probe
from trainer.storage.directory import DirectoryStorage
from trainer.storage.s3 import S3Storage


class CrashingProbe(Probe):
    def __init__(self, operation, **arguments):
        super().__init__(**arguments)
        self.operation = operation
        self.note("workers", os.getpid())
        for kind in (DirectoryStorage, S3Storage):
            for name in ("write", "create", "read", "list", "clear_unfinished"):
                setattr(kind, name, self.counted(getattr(kind, name)))
            delete = self.counted(kind.delete)
            kind.delete = lambda storage, keys, delete=delete: [delete(storage, [key]) for key in list(keys)]

    def counted(self, method):
        def call(storage, subject, *arguments, **options):
            saving = threading.current_thread().name in ("checkpoint-upload", "storage-transfer")
            # How often a receipt is polled for is chance, and a crash there is a crash before the next one.
            if saving and self.step and not (method.__name__ == "read" and "receipt" in subject):
                self.count_operation(f"{method.__name__} {subject}")
            return method(storage, subject, *arguments, **options)

        return call

    def count_operation(self, description):
        for number in itertools.count():
            try:
                (self.notes / f"operation-{number}").touch(exist_ok=False)
                break
            except FileExistsError:
                continue
        if number == self.operation:
            self.note("crashed", description)
            for pid in sorted(map(int, (self.notes / "workers").read_text().split()), key=os.getpid().__eq__):
                os.kill(pid, signal.SIGKILL)
