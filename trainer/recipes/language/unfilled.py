"""A model of transformers whose parameters are on the meta device, for workers to fill only their rows of."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.weights import pretrained_weights
from trainer.config.model import S3
from trainer.errors import ConfigError, extra
from trainer.layouts.initial import read_later
from trainer.tensors.stored import DamagedFile

with extra("huggingface"):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

_RESAVE = (
    "Load it once with from_pretrained, write it with save_pretrained(FOLDER, save_original_format=False), "
    "and name that folder."
)


def unfilled(config: Any, name: str | None) -> Any:
    """With a `name`, it is to get those weights. Its buffers are real, since only `__init__` knows some."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:  # A tied one must stay the same object.
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    if name:
        _find_values(model, name)
    return model


def shallow(config: Any) -> Any:
    """With one layer of each kind, to try out what the architecture does."""
    text = (config := copy.deepcopy(config)).get_text_config()
    kinds = list(dict.fromkeys(getattr(text, "layer_types", None) or ()))
    text.update({"num_hidden_layers": len(kinds) or 1} | ({"layer_types": kinds} if kinds else {}))
    return config


def _find_values(model: Any, name: str) -> None:
    folder = (
        name
        if Path(name).is_dir()
        else snapshot_download(name, allow_patterns=["model*.safetensors*", "generation_config.json"])
    )
    try:
        stored = pretrained_weights(model, folder, S3()) or {}
    except DamagedFile as error:
        raise ConfigError(f"The safetensors files of {name} are damaged.") from error
    own, found = model.state_dict(keep_vars=True), set()
    for key, tensor in own.items():
        if key in stored and stored[key].shape == tensor.shape and tensor not in found:
            read_later(tensor, stored[key]) if tensor.is_meta else tensor.copy_(stored[key][...])
            found.add(tensor)
    if absent := [key for key, tensor in own.items() if tensor not in found]:
        raise ConfigError(
            f"Under train.shards the weights are read straight from safetensors files, but {name} has none "
            f"with {absent[0]} of the shape {list(own[absent[0]].shape)}. {_RESAVE}"
        )
    if Path(folder, "generation_config.json").exists():
        model.generation_config = type(model.generation_config).from_pretrained(folder)
