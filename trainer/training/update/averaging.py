"""The weights that are scored and exported, where they are not the ones that train.

They are a moving average under `train.ema`, and else what a schedule-free optimizer's `eval()` gives.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.checkpoint.weights import plain_name
from trainer.training.saved.optimizer import parameters_in
from trainer.training.saved.values import laid_out_like


class Averaging:
    def __init__(self, model: nn.Module, decay: float | None, optimizers: Sequence[Any]) -> None:
        self._parameters = {plain_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
        self._decay = decay
        self._switching = [
            one for one in optimizers if hasattr(type(one), "eval") and hasattr(type(one), "train")
        ]
        self._averages: dict[Tensor, Tensor] = {}
        for optimizer in self._switching:
            optimizer.train()

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Call it before their first update. Until then a parameter is its own average."""
        if self._decay:
            self._averages |= {p: _wide(p, p.detach().clone()) for p in parameters if p not in self._averages}

    def tensors(self) -> list[Tensor]:
        return list(self._averages.values())

    def update(self) -> None:
        if self._decay and self._averages:
            weights = [parameter.detach().to(average.dtype) for parameter, average in self._averages.items()]
            torch_private.foreach_lerp_(list(self._averages.values()), weights, 1 - self._decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The weights come back from a copy, since an optimizer's way back is not exact."""
        training = {parameter: parameter.detach().clone() for parameter in self._affected()}
        try:
            for optimizer in self._switching:
                optimizer.eval()
                # A task that switches it around each batch would add rounding, by how many it gets.
                optimizer.eval = optimizer.train = lambda: None
            _assign(self._averages)
            yield
        finally:
            for optimizer in self._switching:
                for name in ("eval", "train"):
                    vars(optimizer).pop(name, None)
                optimizer.train()
            _assign(training)

    def state_dict(self) -> dict[str, Tensor]:
        averages = self._averages
        if self._switching and not self._decay:
            with self.applied():
                averages = {parameter: parameter.detach().clone() for parameter in self._affected()}
        return {name: averages[p] for name, p in self._parameters.items() if p in averages}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        if self._decay:
            self._averages = {p: _wide(p, saved[n]) for n, p in self._parameters.items() if n in saved}

    def _affected(self) -> set[Tensor]:
        return {*self._averages, *(p for optimizer in self._switching for p in parameters_in(optimizer))}


def _wide(parameter: Tensor, value: Tensor) -> Tensor:
    """In 16 bits, a thousandth of a step would be rounded away."""
    return laid_out_like(parameter, value, torch.promote_types(parameter.dtype, torch.float32))


def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.detach().copy_(value)
