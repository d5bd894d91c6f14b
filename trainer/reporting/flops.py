"""The two sides of model FLOPs utilisation (MFU): what a sample costs, and what the device could do."""

import re
from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.data.plan import StepPlan
from trainer.training.passes.trial import try_out
from trainer.training.workload import Workload

PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe|H800 PCIe": 756,
    "H100|H200|H800|GH200": 989,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A100|A800": 312,
    "A30": 165,
    "A40": 150,
    "A10": 125,
    "A10G": 70,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "MI300X|MI325X": 1307,
}
"""The makers' rates for dense 16-bit products with fp32 sums, by words in the name. The first match wins."""


def peak_tflops(device_name: str) -> float | None:
    if re.search(r"\b(MIG|Laptop)\b", device_name):
        return None
    return next(
        (peak for words, peak in PEAK_TFLOPS.items() if re.search(rf"\b({words})\b", device_name)), None
    )


def count_flops_per_sample(workload: Workload, step: StepPlan, phases: Sequence[str | None]) -> float:
    """Runs a few samples of a finished step again.

    A real micro-batch cannot be counted: the counter splits operations up, which alters their last bits.
    """
    whole = workload.plan.micro_batch(step, 0)
    # A quarter, which fits the device even if the real step only does so compiled.
    part = whole._replace(indices=whole.indices[: max(2, len(whole.indices) // 4)])
    batch = next(workload.loader.load([part]))
    # A compiled function that met the counter would stay uncompiled for good.
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        try_out(workload, batch, step.source, step.step, phases)
    return int(counter.get_total_flops()) / len(part.indices)
