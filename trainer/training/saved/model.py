"""The model's weights, and what its `state_dict` leaves out: what is frozen, and what is in eval mode."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.checkpoint.weights import load_weights, plain_name, with_plain_names
from trainer.devices.runtime import named_modules_of
from trainer.run.identity import refuse_changes
from trainer.task import Task
from trainer.training.saved.values import evolved


class ModelState:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._as_built = self._facts()

    def state_dict(self) -> dict[str, Any]:
        now, built = self._facts(), self._as_built
        changes = {kind: evolved(now[kind], built[kind]) for kind in now}
        # Observers size their buffers when they first see data, which is no change of the model.
        changes["shapes"] = {name: built["shapes"].get(name) for name in changes["shapes"]}
        return {"model": with_plain_names(self._task.model.state_dict()), "model_changes": changes}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        changes = saved.get("model_changes", {})
        shapes = shapes_of(with_plain_names(saved["model"])) | changes.get("shapes", {})
        refuse_changes(shapes, self._as_built["shapes"])
        load_weights(self._task.model, saved["model"], resize_buffers=True)
        trainable = self._as_built["trainable"] | changes.get("trainable", {})
        for name, parameter in parameters_of(self._task).items():
            if parameter.requires_grad != trainable.get(name, parameter.requires_grad):
                parameter.requires_grad_(trainable[name])
        training = self._as_built["training"] | changes.get("training", {})
        for name, layer in self._layers().items():
            layer.training = training.get(name, layer.training)

    def _facts(self) -> dict[str, dict[str, Any]]:
        return {
            "shapes": shapes_of(with_plain_names(self._task.model.state_dict())),
            "trainable": {name: one.requires_grad for name, one in parameters_of(self._task).items()},
            "training": {name: layer.training for name, layer in self._layers().items()},
        }

    def _layers(self) -> dict[str, nn.Module]:
        modules = named_modules_of(self._task).items()
        return {
            plain_name(name): layer for top, one in modules for name, layer in one.named_modules(prefix=top)
        }


def shapes_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return {f"the shape of the model's {name}": list(value.shape) for name, value in tensors.items()}


def parameters_of(task: Task) -> dict[str, nn.Parameter]:
    found = {name: value for name, value in vars(task).items() if isinstance(value, nn.Parameter)}
    for top, module in named_modules_of(task).items():
        found |= {plain_name(name): parameter for name, parameter in module.named_parameters(top)}
    return found
