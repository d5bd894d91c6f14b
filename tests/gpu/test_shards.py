"""Sharding over NCCL. The workers share the first GPU, so that the test is the same on any machine."""

import json

import pytest

from launcher.gpus import visible_gpus
from tests.gpu.device import ON_GPU, RESOURCES, assert_is_the_device


@pytest.mark.long
def test_a_sharded_transformer_survives_a_drill_with_the_same_bits(make_run, monkeypatch, record_property):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 420)
    train = {"shards": 2, "precision": "bf16", "ema": 0.9}
    run = make_run(args={"blocks": 2, "hidden": 22}, train=train, resources=RESOURCES | {"nodes": 4})
    if ON_GPU:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus()[0])
    else:
        run.simulate_nccl()
    output = run.launcher("drill", "--faults", 4 if ON_GPU else 1, "--json").stdout
    record_property("drill", output)

    findings = json.loads(output)
    assert_is_the_device(findings["device"])
    assert findings["passed"] and findings["identical"]
