"""Imported once in the fork server, so that a worker, and above all a replacement, starts in milliseconds.

Nothing here may start a thread or touch a GPU, since neither survives a fork.
"""

import gc
import importlib
import os
import signal

# Schedulers signal every process of a job, and the server must outlive its workers' last save.
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, signal.SIG_IGN)

gc.disable()
importlib.import_module("components.worker.process")
# Building any optimizer imports it, which takes seconds.
importlib.import_module(importlib.import_module("trainer.torch_private").COMPILER_MODULE)
importlib.import_module("trainer.storage").preload(os.environ["LAUNCHER_RUN"])
gc.freeze()
gc.enable()
