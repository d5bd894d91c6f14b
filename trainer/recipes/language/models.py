"""The model and its tokenizer, from the hub or from a folder."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from trainer.errors import ConfigError, extra
from trainer.recipes.language.unfilled import shallow, unfilled
from trainer.text import decode

with extra("huggingface"):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


class Lora(BaseModel):
    """peft's `LoraConfig`, of which any other key may be given too."""

    model_config = ConfigDict(frozen=True, extra="allow")

    r: PositiveInt = 16
    lora_alpha: PositiveInt | PositiveFloat | None = None
    """Default: twice the rank."""
    target_modules: str | list[str] = "all-linear"


def load_tokenizer(name: str, template: Path | None) -> Any:
    with _loading(f"The tokenizer {name}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ConfigError(f"{name} has no tokenizer's files. Name one in args.tokenizer.")
    if template:
        with _loading("args.chat_template"):
            tokenizer.chat_template = decode(template.read_bytes()).replace("\r\n", "\n")
    return tokenizer


def load_model(
    name: str, changes: Mapping[str, Any], lora: Lora | None, *, pretrained: bool, shards: int | None = None
) -> Any:
    """In fp32 whatever it was saved in, since small updates vanish in 16-bit weights.

    With `shards`, the trainer is going to fill what is left on the meta device.
    """
    if lora and not pretrained:
        raise ConfigError("args.lora would freeze random weights. Remove it, or set args.pretrained.")
    if lora and (lost := [key for key in changes if "drop" not in key]):
        raise ConfigError(
            f"args.config: an adapter is loaded onto the model as it was, without {', '.join(lost)}. Save "
            "the changed model to a folder, and name that in args.model."
        )
    # An adapter records where its base is.
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    with _loading(f"The model {name}"):
        config = AutoConfig.from_pretrained(name)
    if unknown := [key for key in changes if not hasattr(config, key)]:
        raise ConfigError(f"args.config: {type(config).__name__} has no {', '.join(unknown)}.")
    with _loading(f"The model {name}"):
        config.update(dict(changes))
        if getattr(config, "layer_types", None) and "num_hidden_layers" in changes:
            config.layer_types = list(
                itertools.islice(itertools.cycle(config.layer_types), config.num_hidden_layers)
            )
        adapter_seed = int(torch.randint(2**62, ()))
        if shards is None or (pretrained and shards == 1):
            model = _whole(name if pretrained else None, config)
        else:
            model = unfilled(config, name if pretrained else None)
    _refuse_seeing_ahead(model)
    return (_with_adapter(model, lora, adapter_seed) if lora else model).train()


def _whole(name: str | None, config: Any) -> Any:
    if name is None:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)


def refuse_attention_across(model: Any) -> None:
    """transformers tells documents apart by their positions, but not in every model. Only trying shows it."""
    tokens = torch.tensor([[1, 2, 3, 7, 8, 9], [4, 5, 6, 7, 8, 9]])
    first, second = _logits(model, tokens, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]] * 2))
    if not _are_alike(first[3:], second[3:]):
        raise ConfigError(
            f"args.separate_documents: in this version of transformers, {model.config.model_type} lets "
            "packed documents see each other whatever their positions are."
        )


def _refuse_seeing_ahead(model: Any) -> None:
    """An encoder such as BERT loads as a causal model too, and would learn to copy the next token."""
    first, second = _logits(model, torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]]))
    if not _are_alike(first[:2], second[:2]):
        raise ConfigError(
            f"args.model: {model.config.model_type} sees later tokens, so it is no causal model."
        )


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """But for rounding, which in a mixture of experts depends on the other tokens."""
    return bool((first - second).abs().max() <= 1e-5 * first.abs().max())


def _logits(model: Any, tokens: torch.Tensor, **inputs: torch.Tensor) -> list[torch.Tensor]:
    """Row by row, so that equal work gives equal bits."""
    if any(parameter.is_meta for parameter in model.parameters()):
        model = _whole(None, shallow(model.config))
    was_training = model.training
    with torch.no_grad():
        rows = [
            {name: one[[row]] for name, one in (inputs | {"input_ids": tokens}).items()} for row in (0, 1)
        ]
        logits = [model.eval()(**row, use_cache=False).logits[0] for row in rows]
    model.train(was_training)
    return logits


def _with_adapter(model: Any, lora: Lora, seed: int) -> Any:
    with extra("huggingface"):
        from peft import LoraConfig, get_peft_model
        from peft.tuners.lora import LoraLayer

    options: dict[str, Any] = {"task_type": "CAUSAL_LM"} | lora.model_dump()
    options |= {"lora_alpha": lora.lora_alpha or 2 * lora.r}
    if unknown := options.keys() - {field.name for field in dataclasses.fields(LoraConfig)}:
        raise ConfigError(f"args.lora: peft's LoraConfig has no {', '.join(sorted(unknown))}.")
    if options.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise ConfigError("args.lora: that init_lora_weights alters the base model, which no adapter holds.")
    if options.get("use_dora") and any(parameter.is_meta for parameter in model.parameters()):
        raise ConfigError(
            "args.lora: use_dora starts from the whole weights, and cannot go with train.shards."
        )
    with _loading("args.lora"):
        model = get_peft_model(model, settings := LoraConfig(**options))
    # Drawn again, since peft leaves them on the meta device if the base is there.
    torch.manual_seed(seed)
    layers: list[Any] = [one for one in model.modules() if isinstance(one, LoraLayer)]
    for layer in layers:
        for matrix in (*layer.lora_A.values(), *layer.lora_B.values()):
            matrix.to_empty(device="cpu").reset_parameters()
        for matrices in (layer.lora_embedding_A, layer.lora_embedding_B):
            for matrix in matrices.to_empty(device="cpu").values():
                torch.nn.init.normal_(matrix)
        layer.reset_lora_parameters("default", settings.init_lora_weights)
    return model


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        # A hub that is away for a moment must not end the run that a new node was about to join.
        cause = error.__cause__ or error
        if isinstance(cause, LocalEntryNotFoundError | ConnectionError | TimeoutError) or (
            isinstance(cause, HfHubHTTPError) and cause.response.status_code >= 429
        ):
            raise
        raise ConfigError(f"{what} cannot be loaded: {error}") from error
