"""torch's private names stay in one module, and work. `make test-torch` runs this under other versions."""

import ast
import contextlib
import copy
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from trainer import torch_private
from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.layouts.elementwise import Rows
from trainer.layouts.fsdp.engine import Engine

ROOT = Path(__file__).parents[2]
MINUTE = timedelta(minutes=1)


def test_no_other_module_uses_a_private_name_of_torch():
    def foreign_names(path):
        """Private attributes that the module itself does not define, and private modules of torch."""
        text = path.read_text()
        nodes = list(ast.walk(ast.parse(text)))
        used = {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "os")
        }
        used -= {"_replace", "_asdict", "_fields"}  # Those of named tuples.
        private = {name for name in used if re.fullmatch(r"_[^_].*", name) and f"self.{name}" not in text}
        return private | set(re.findall(r"\btorch(?:\.\w+)*\._[^_]\w*", text))

    sources = [
        path for package in ("trainer", "components", "launcher") for path in (ROOT / package).rglob("*.py")
    ]
    users = [
        path for path in sources if re.search(r"^\s*(import|from) torch\b", path.read_text(), re.MULTILINE)
    ]
    found = {path.name: names for path in users if (names := foreign_names(path))}
    of_torchmetrics = {"_enable_compute_groups", "_groups", "_groups_checked", "_reductions", "_update_count"}
    assert found.pop("metric_objects.py") == of_torchmetrics
    assert list(found) == ["torch_private.py"], found


def test_the_operations_on_lists():
    tensors = [torch.zeros(4), torch.zeros(9)]
    torch_private.foreach_copy_(tensors, [torch.ones(4), torch.ones(9)])
    torch_private.foreach_mul_(tensors, 4.0)
    torch_private.foreach_lerp_(tensors, [torch.zeros(4), torch.zeros(9)], 0.5)
    assert [norm.item() for norm in torch_private.foreach_norm(tensors)] == [4, 6]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_fused_step_has_the_bits_of_the_optimizers_own(kind):
    theirs = nn.Parameter(torch.randn(5))
    ours = copy.deepcopy(theirs)
    optimizers = [kind([parameter], weight_decay=0.1, fused=True) for parameter in (theirs, ours)]
    theirs.grad = ours.grad = torch.randn(5)
    for optimizer in (*optimizers, optimizers[0]):
        optimizer.step()
    state = optimizers[1].state[ours]
    torch_private.count_steps_([state["step"]])
    tensors = (ours.detach(), ours.grad, state["exp_avg"], state["exp_avg_sq"], state["step"])
    torch_private.fused_adam_(optimizers[1].param_groups[0], *([one] for one in tensors))
    assert torch.equal(ours, theirs)
    assert __import__(torch_private.COMPILER_MODULE)


def test_weights_get_their_layers_versions():
    layer = nn.BatchNorm1d(1)
    weights = {key: value for key, value in layer.state_dict().items() if key != "num_batches_tracked"}
    layer.load_state_dict(weights)  # Taken for the format that had no such buffer.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        layer.load_state_dict(torch_private.with_layer_versions(weights, layer))


def test_a_loaders_processes_stop():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    (process,) = iter(loader)._workers
    torch_private.stop_loader_processes(loader)
    assert not process.is_alive()


def test_gloo_connects_and_gathers():
    def member(rank):
        backend = torch_private.gloo_backend(
            store, rank, 2, "127.0.0.1", connect_timeout=MINUTE, timeout=MINUTE
        )
        group = Group(rank=rank, size=2, backend=backend)
        group.warm_up(all_to_all=True)
        return group.gather(rank), group.decide(lambda: "first"), backend

    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        assert [result[:2] for result in threads.map(member, range(2))] == [([0, 1], "first")] * 2


def test_the_default_groups_backend_is_found(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert torch_private.default_backend(torch.device("cpu")).name() == "gloo"
        assert dist.group.WORLD.get_group_store().add("key", 1) == 1
    finally:
        dist.destroy_process_group()


def test_nccl_has_what_is_asked_of_it():
    assert torch_private.has_timed_out(SimpleNamespace(get_error=lambda: torch_private.ErrorType.TIMEOUT))
    if torch.version.cuda:  # A CPU build has no NCCL backend.
        options = torch_private.nccl_options("name", 2, MINUTE)
        assert (options.config.blocking, options.global_ranks_in_group, options._timeout) == (
            0,
            [0, 1],
            MINUTE,
        )
        used = {
            "_allgather_base",
            "alltoall_base",
            "eager_connect_single_device",
            "get_error",
            "abort",
            "name",
        }
        assert used <= set(dir(dist.ProcessGroupNCCL))
        assert {"cudaHostRegister", "cudaHostUnregister"} <= set(dir(torch._C._cudart))


def test_fsdp_runs_a_pass_on_our_collectives_or_is_refused_for_its_age():
    def engine_for(model, shard):
        shapes = {one: one.shape for one in model.parameters()}
        for one in shapes:
            torch_private.set_data(one, one.detach().chunk(2)[shard].clone())
        return Engine([model], {model[0]: "first"}, shapes, shards=2, device=torch.device("cpu"), casts=True)

    def member(rank):
        def connect(part, name, *_):
            where = (dist.PrefixStore(name, store), part.rank, part.size, "127.0.0.1")
            part.backend = torch_private.gloo_backend(*where, connect_timeout=MINUTE, timeout=MINUTE)

        (group := Group(rank=rank, size=2)).split(2, connect)
        engine, model, found = engines[rank], models[rank], {}
        engine.replica.attach(group, contextlib.nullcontext)
        engine.sink = lambda _, __, columns: found.update(
            {one: part.clone() for one, part in columns.items()}
        )
        with engine.together(alike=True), engine.turn():
            engine.run(lambda: model(inputs).sum()).backward()
        model.load_state_dict(model.state_dict())
        with Rows().guarded({model[0].weight: 4}, "", reads=True):
            assert (model[0].weight * 2).shape == (4, 4)
        return [found[one].flatten() for one in model.parameters()]

    plain, inputs, store = (
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)),
        torch.randn(3, 4),
        dist.HashStore(),
    )
    models = [copy.deepcopy(plain) for _ in range(2)]
    if torch.__version__ < "2.13":
        with pytest.raises(ConfigError, match=r"needs torch 2\.13"):
            engine_for(models[0], 0)
        return
    engines = list(map(engine_for, models, range(2)))
    plain(inputs).sum().backward()
    with ThreadPoolExecutor(2) as threads:
        for gradients in threads.map(member, range(2)):
            torch.testing.assert_close(gradients, [one.grad.flatten() for one in plain.parameters()])
