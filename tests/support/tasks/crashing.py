"""The probe, in a run whose workers all die at one storage operation of a save."""

import os
import re
import signal
import threading
from collections import Counter

from tests.support.tasks.probe import Probe
from trainer.storage.directory.backend import DirectoryStorage
from trainer.storage.s3.backend import S3Storage


class CrashingProbe(Probe):
    """Dies at the first operation not in `spared`. They go by name, since the workers' order is chance."""

    def __init__(self, spared, **arguments):
        super().__init__(**arguments)
        self.spared, self.seen = spared, Counter()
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
                self.crash_unless_spared(re.sub("[0-9a-f]{32}", "ID", f"{method.__name__} {subject}"))
            return method(storage, subject, *arguments, **options)

        return call

    def crash_unless_spared(self, operation):
        self.seen[operation] += 1
        if (name := f"{operation} #{self.seen[operation]}") not in self.spared:
            self.note("crashed", name)
            for pid in sorted(map(int, (self.notes / "workers").read_text().split()), key=os.getpid().__eq__):
                os.kill(pid, signal.SIGKILL)
