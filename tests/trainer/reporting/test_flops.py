import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on, train_probe_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.small import Deep
from trainer import Task, fit
from trainer.reporting.flops import peak_tflops
from trainer.reporting.timing.speed import Speed


class TwoLayers(Task):
    FLOPS = 2 * (2 * 8 * 16 + 3 * 16 * 4)
    """Each product forward, for its weights' gradient and, but in the first layer, for its input's."""

    def __init__(self, whole_batches_only=False):
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))
        self.train_data, self.whole_batches_only = TensorDataset(torch.randn(64, 8)), whole_batches_only

    def count(self, batch, source):
        return 5 * len(batch[0])

    def loss(self, batch, source):
        assert len(batch[0]) == 16 or not self.whole_batches_only, "a short batch"
        return self.model(batch[0]).square().mean()


def settings(run, **changes):
    train = {"duration": "4 steps", "batch_size": 16}
    return {
        "name": "probe",
        "storage": run.spec["storage"],
        "train": train,
        "logging": {"every": "2 steps"},
    } | changes


@pytest.mark.parametrize(("workers", "given"), [(1, None), (2, None), (1, 1000)])
def test_mfu_is_the_models_operations_over_the_peak_of_all_workers(make_run, capfd, workers, given):
    run, metrics = make_run(), {"peak_tflops": 0.001, "flops_per_sample": given}
    spec = settings(run, metrics=metrics)
    spec["train"]["micro_batch_size"] = 8
    assert fit(TwoLayers, **spec) if workers == 1 else fit_on(workers, TwoLayers, spec) == [0] * workers
    for row in (*run.history(), run.status().model_dump()):
        assert row["tokens_per_second"] == pytest.approx(5 * row["samples_per_second"])
        flops = given or TwoLayers.FLOPS
        assert row["mfu"] == pytest.approx(row["samples_per_second"] * flops / (workers * 1e9))
    assert workers > 1 or " tokens/s  MFU " in capfd.readouterr().out


def test_counting_changes_no_bit_of_a_run(make_run):
    run = train_probe_on(2, make_run(metrics={"peak_tflops": 1}))
    assert run.history()[-1]["mfu"] > 0
    run.assert_ended_as_if_undisturbed()


def test_counting_sends_no_gradient_to_a_peer(make_run):
    runs = [make_run(steps=6, train={"bitwise": False}, metrics={"peak_tflops": peak}) for peak in (None, 1)]
    for run in runs:
        assert fit_on(2, Deep, run.spec | {"args": {}}) == [0, 0]
    assert [("mfu" in run.history()[-1], "tokens_per_second" in run.history()[-1]) for run in runs] == [
        (False, False),
        (True, False),
    ]
    assert_same_bits(*(run.state() for run in runs))


def test_a_model_that_the_task_has_compiled_stays_compiled(make_run):
    task, calls = TwoLayers(), []
    task.model = torch.compile(task.model, backend=lambda graph, _: lambda *x: calls.append(1) or graph(*x))
    assert fit(task, **settings(make_run(), metrics={"peak_tflops": 1})).progress.mfu > 0
    assert len(calls) == 4


def test_a_task_that_cannot_be_counted_trains_without_the_figure(make_run):
    run = make_run()
    outcome = fit(TwoLayers, **settings(run, metrics={"peak_tflops": 1}, args={"whole_batches_only": True}))
    assert (outcome.state, outcome.progress.mfu) == ("succeeded", None)
    (event,) = run.events("no-mfu")
    assert "a short batch" in event["message"] and "metrics.flops_per_sample" in event["message"]


def test_each_source_counts_with_its_own_cost():
    speed = Speed(200, {"small": 1.0, "large": 10.0}, counts_tokens=False)
    speed.peak_flops = 100
    speed.add(1.0, "small", samples=20, tokens=20)
    speed.add(1.0, "large", samples=3, tokens=3)
    assert speed.figures(steps_left=4) == {"samples_per_second": 11.5, "seconds_left": 4, "mfu": 0.25}


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40S", 362),
        ("Tesla T4", 65),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA RTX A4000", None),
        ("cpu", None),
    ],
)
def test_a_peak_rate_is_found_by_whole_words_of_the_name(name, peak):
    assert peak_tflops(name) == peak
