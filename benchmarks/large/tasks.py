"""Variants of the paced task."""

import contextlib
import ctypes
import os
import re
import time
from pathlib import Path

import psutil
import torch

from benchmarks import workloads
from benchmarks.tasks import Paced
from trainer.loop.sync import Synchronizer

FIRST_STEP_SECONDS = 20


class SlowToStart(Paced):
    """As if it compiled."""

    is_warm = False

    def loss(self, batch, source):
        time.sleep(0 if self.is_warm else FIRST_STEP_SECONDS)
        self.is_warm = True
        return super().loss(batch, source)


class Metered(Paced):
    """Notes what each sync that brings it a state costs in memory and on the wire, in MiB."""

    def __init__(self):
        super().__init__()

        def sync(synchronizer, group, real=Synchronizer.sync, **options):
            is_new, sent = not synchronizer.lineage, psutil.net_io_counters().bytes_sent
            with peak_growth() as growth:
                result = real(synchronizer, group, **options)
            sent = (psutil.net_io_counters().bytes_sent - sent) / 2**20
            if is_new:
                Path(os.environ["STEP_LOG"]).with_name("sync").write_text(f"{growth[0]} {sent}")
            return result

        Synchronizer.sync = sync


class Lora(Metered):
    """The layers of distilgpt2, whose weights' values do not matter here."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    def loss(self, batch, source):
        tokens = torch.randint(50_000, (workloads.PACED_MICRO_BATCH, 8))
        return self.model(tokens, labels=tokens).loss


@contextlib.contextmanager
def peak_growth():
    """Afterwards the list holds the MiB by which the resident memory rose at most."""

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory that is still resident would hide the rise.
    Path("/proc/self/clear_refs").write_text("5")
    growth, before = [], peak()
    yield growth
    growth.append(peak() - before)
