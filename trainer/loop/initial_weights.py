"""`train.init_from` comes after the task is built, and so after any copy that it has made of its model."""

import torch
from torch import Tensor, nn

from trainer.checkpoint.weights import load_weights, start_from, with_plain_names
from trainer.devices.runtime import modules_of
from trainer.tensors.codec import flatten
from trainer.tensors.rooms import Room
from trainer.training.state import TrainState
from trainer.training.workload import Workload


def load_initial_weights(workload: Workload, state: TrainState, origin: str) -> list[str]:
    """Modules that are copies get them too. Returns the paths of other saved copies, which are now stale."""
    model = workload.task.model
    copies = [
        part for one in modules_of(workload.task) for part in (one, *one.children()) if _is_copy(part, model)
    ]
    largest = max(model.parameters(), key=Tensor.numel).detach()
    old = largest.clone()
    start_from(model, origin, workload.config.s3, Room(workload.layout.rows_to_keep, weights_only=True))
    for copy in copies:
        load_weights(copy, model.state_dict())
    if _equal(old, largest) or (old == old.flatten()[0]).all():
        return []
    return [path for path, tensor in flatten(state.state_dict())[1].items() if _equal(tensor, old)]


def _is_copy(module: nn.Module, model: nn.Module) -> bool:
    ours, theirs = (with_plain_names(dict(one.named_parameters())) for one in (model, module))
    return (
        module is not model and ours.keys() == theirs.keys() and all(_equal(ours[n], theirs[n]) for n in ours)
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)
