"""Recovery over NCCL, with three workers."""

import json

import pytest
import torch

from launcher.drill.faults import ALL_FAULTS
from launcher.gpus import visible_gpus
from tests.gpu.device import ON_GPU, RESOURCES, assert_is_the_device, on_three_nodes
from tests.support.groups import train_probe_on
from tests.support.runs import assert_same_bits
from tests.trainer.copying.test_handover import KILL, LARGE, cancel_after_the_join, lose_a_worker


def test_a_drill_with_every_kind_of_fault_ends_bit_identical(make_run, monkeypatch, record_property):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 420)
    best = {"best": [{"metric": "loss", "mode": "min"}]}
    run = make_run(resources=RESOURCES, validation=best)
    if ON_GPU:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus()[0])
    else:
        run.simulate_nccl()
    output = run.launcher("drill", "--kind", "all", "--faults", len(ALL_FAULTS), "--json").stdout
    record_property("drill", output)

    findings = json.loads(output)
    assert_is_the_device(findings["device"])
    assert findings["passed"] and findings["identical"]
    assert {blow["fault"] for blow in findings["blows"]} == set(ALL_FAULTS)


@pytest.mark.long
def test_a_large_state_reaches_a_newcomer_during_a_step(make_run, monkeypatch):
    train = {"schedule": "constant"}
    run = make_run(steps=10**6, train=train, args=LARGE | KILL)
    on_three_nodes(run, monkeypatch)
    run.change(recovery={"join_window": "2m"})
    lose_a_worker(run)
    cancel_after_the_join(run)

    calm = make_run(steps=run.last_step(), train=train, args=LARGE, resources=RESOURCES)
    assert_same_bits(run.state(), train_probe_on(1, calm).state())


def test_survivors_of_a_kill_during_an_all_reduce_go_on_in_their_processes(make_run, monkeypatch):
    """A drill is bitwise, and so never uses the ordinary sum of gradients."""
    train = {"bitwise": False, "precision": "fp32", "tf32": False, "optimizer": {"name": "sgd"}}
    steps = 30
    calm = train_probe_on(1, make_run(steps=steps, train=train, resources=RESOURCES))
    run = make_run(
        held=True, steps=steps, train=train, args={"faults": [{"at": "loss", "step": 5, "do": "kill"}]}
    )
    on_three_nodes(run, monkeypatch)
    run.change(recovery={"join_window": "2m"})
    run.start()
    run.wait_for_step(6)
    run.wait_for_workers(3)
    run.finish()

    assert (run.faults_fired(), run.steps_lost(), run.events("restored")) == (1, 0, [])
    assert len({pid for _, pid, _ in run.noted_steps()}) == 4
    torch.testing.assert_close(run.state(), calm.state(), rtol=1e-3, atol=1e-4)
