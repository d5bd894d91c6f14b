"""The CUDA paths. Those with several workers need as many GPUs, since NCCL takes one per rank."""

import pytest
import torch

from tests.support.runs import assert_same_bits

pytestmark = pytest.mark.gpu


def on_one_gpu(make_run, **settings):
    run = make_run(steps=300, resources={"gpus": 1}, **settings)
    run.submit()
    return run


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_killed_gpu_worker_resumes_to_the_same_bits(make_run, precision):
    settings = {"train": {"precision": precision}, "checkpoint": {"every": "20 steps"}}
    run = on_one_gpu(make_run, args={"faults": [{"at": "loss", "step": 150, "do": "kill"}]}, **settings)
    assert run.faults_fired() == 1
    assert_same_bits(run.state(), on_one_gpu(make_run, **settings).state())


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three CUDA devices")
def test_survivors_abort_nccl_and_regroup_in_their_processes(make_run):
    run = make_run(held=True, resources={"nodes": "2-3", "gpus": 1})
    run.start()
    everyone = run.wait_for_workers(3)
    dead = run.kill_node("node0")
    assert run.wait_for_workers(2, without=dead) == everyone - dead
    run.wait_for_workers(3, without=dead)
    run.finish()

    assert run.steps_lost() == 0
    assert_same_bits(run.state(), on_one_gpu(make_run).state())
