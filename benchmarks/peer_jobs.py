"""The paced workload as each peer's manual would have it: `python -m benchmarks.peer_jobs PEER`."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.workloads import PACED_SAVE_EVERY, fully_sharded, note_step, paced_loss, paced_model

FOREVER = 10**6


class Replica:
    def __init__(self):
        torch.manual_seed(0)
        self.model = paced_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def restarting_loop():
    """For engines that restart every worker: resume from the last checkpoint, train, save."""
    replica, path, done = Replica(), Path(os.environ["STEP_LOG"]).with_suffix(".pt"), 0
    if path.exists():
        done, state = torch.load(path)
        replica.load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(replica.model, gradient_as_bucket_view=True)
    for step in range(done + 1, FOREVER):
        paced_loss(model).backward()
        replica.optimizer.step()
        replica.optimizer.zero_grad()
        note_step(step)
        if step % PACED_SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save((step, replica.state_dict()), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)


def torchrun():
    dist.init_process_group("gloo")
    restarting_loop()


def fsdp():
    """The same on stock FSDP2, with its distributed checkpoints."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_sharded(paced_model(), lambda model: model[::2])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    newest = Path(os.environ["STEP_LOG"]).with_suffix(".newest")

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if done := int(newest.read_text()) if newest.exists() else 0:
        dcp.load(saved := state(), checkpoint_id=newest.with_suffix(f".{done}"))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(done + 1, FOREVER):
        paced_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        note_step(step)
        if step % PACED_SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=newest.with_suffix(f".{step}"))
            if dist.get_rank() == 0:
                newest.with_suffix(".new").write_text(str(step))
                newest.with_suffix(".new").replace(newest)


def ray(address, fewest, most, monitor_seconds):
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(address, _node_ip_address=address.partition(":")[0])
    scaling = ScalingConfig(
        num_workers=(int(fewest), int(most)), elastic_resize_monitor_interval_s=float(monitor_seconds)
    )
    failures = RunConfig(storage_path=os.environ["HOME"], failure_config=FailureConfig(max_failures=100))
    TorchTrainer(restarting_loop, scaling_config=scaling, run_config=failures).fit()


def torchft(fewest, timeout_seconds):
    import torchft

    replica, store = Replica(), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=float(timeout_seconds))),
        replica.load_state_dict,
        replica.state_dict,
        min_replica_size=int(fewest),
        rank=0,
        world_size=1,
        replica_id=f"replica-{os.getpid()}",
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
    )
    optimizer = torchft.Optimizer(manager, replica.optimizer)
    while (step := manager.current_step()) < FOREVER:
        optimizer.zero_grad()
        paced_loss(replica.model).backward()
        # By hand, since the DDP wrapper of torchft 0.2.0 fails an assertion when a peer dies.
        reductions = [manager.allreduce(parameter.grad) for parameter in replica.model.parameters()]
        for reduction in reductions:
            reduction.wait()
        optimizer.step()
        if manager.current_step() > step:
            note_step(manager.current_step())


def lighthouse(address, fewest, *tuning):
    import signal

    from torchft.coordination import LighthouseServer

    options = {name: int(value) for name, value in (pair.split("=") for pair in tuning)}
    _server = LighthouseServer(bind=address, min_replicas=int(fewest), join_timeout_ms=10_000, **options)
    signal.pause()


if __name__ == "__main__":
    {job.__name__: job for job in (torchrun, fsdp, ray, torchft, lighthouse)}[sys.argv[1]](*sys.argv[2:])
