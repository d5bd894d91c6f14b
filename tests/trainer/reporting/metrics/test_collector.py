import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

from trainer.process.counters import Reading
from trainer.process.status import WorkerStatus
from trainer.reporting.metrics.collector import NodeCollector
from trainer.reporting.metrics.families import FAMILIES
from trainer.reporting.metrics.readings import LONGEST_NAME, MOST_NAMES
from trainer.run.records import Progress


def values(collector, name):
    samples = (sample for family in collector.collect() for sample in family.samples)
    return [sample.value for sample in samples if sample.name == f"trainer_{name}"]


def test_counters_exist_before_the_first_step():
    collector = NodeCollector("run", "node", gpus=0)
    collector.add_worker(0, WorkerStatus())
    for name in FAMILIES:
        if name.endswith("_total"):
            assert set(values(collector, name)) == {0}, name


def test_a_departed_worker_vanishes_and_its_samples_stay():
    collector, status = NodeCollector("run", "node", gpus=0), WorkerStatus()
    collector.add_worker(0, status)
    status.counters.samples = 24
    collector.remove_worker(0)
    assert values(collector, "worker_seconds_total") == []
    assert values(collector, "samples_total") == [24]


def test_a_node_shows_its_fault_for_as_long_as_it_is_set_aside():
    collector = NodeCollector("run", "node1", gpus=0)
    collector.set_aside("audit")
    (family,) = (family for family in collector.collect() if family.name == "trainer_node_set_aside")
    assert [(family.type, one.labels, one.value) for one in family.samples] == [
        ("gauge", {"run": "run", "node": "node1", "fault": "audit"}, 1)
    ]
    collector.set_aside(None)
    assert values(collector, "node_set_aside") == []


def test_a_half_written_reading_leaves_the_last_whole_one():
    collector, status = NodeCollector("run", "node", gpus=0), WorkerStatus()
    collector.add_worker(0, status)
    status.counters.in_group = True
    status.counters.show(Reading(progress=Progress(step=7)))
    assert values(collector, "run_step") == [7]
    status.counters._reading = b'{"progress": {"step": 8'
    assert values(collector, "run_step") == [7]


def test_a_task_with_endless_scores_does_not_flood_prometheus():
    collector = NodeCollector("run", "node", gpus=0)
    collector.hear_of(Progress(validation={f"{index}" + "x" * 500: None for index in range(1000)}))
    (family,) = (family for family in collector.collect() if family.name == "trainer_run_validation_score")
    assert len(family.samples) == MOST_NAMES
    assert all(len(one.labels["score"]) == LONGEST_NAME and math.isnan(one.value) for one in family.samples)


def test_a_missing_gpu_driver_costs_only_the_gpu_metrics(monkeypatch):
    import pynvml

    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    collector = NodeCollector("run", "node", gpus=2)
    assert values(collector, "gpu_memory_used_bytes") == []
    assert values(collector, "node_memory_used_bytes")[0] > 0


def test_a_node_reports_only_its_own_gpus(monkeypatch):
    four_gpus = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(used=index, total=80),
        nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=25 * index),
    )
    monkeypatch.setitem(sys.modules, "pynvml", four_gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert values(NodeCollector("run", "node", gpus=2), "gpu_utilization_ratio") == [0.5, 0.75]


def test_the_manual_lists_exactly_the_metrics_that_exist():
    page = (Path(__file__).parents[4] / "docs" / "monitoring.md").read_text()
    first_cells = re.findall(r"^\| (`trainer_.*?) \|", page, re.MULTILINE)
    assert set(re.findall(r"`trainer_(\w+)", " ".join(first_cells))) == set(FAMILIES)
