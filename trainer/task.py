"""What a user writes: a model, its data and a loss."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DEFAULT_SOURCE = "default"
"""The name that `loss` and the other methods get when the data is not a dict of named sources."""


@dataclass(frozen=True)
class Source:
    """A map-style dataset, and how to batch it."""

    dataset: Any
    weight: float = 1.0
    """Its share of the training steps, relative to the other sources."""
    collate: Callable[[list[Any]], Any] | None = None
    """Turns a list of samples into a batch. Default: torch's `default_collate`."""
    batch_size: int | None = None
    """Replaces `train.batch_size`, or `validation.batch_size` for a validation set."""
    micro_batch_size: int | None = None
    """Replaces `train.micro_batch_size`."""
    shuffle: bool = True
    """Whether each training epoch has a new order. Validation never shuffles."""


class Task:
    """Set `model` and `train_data` in `__init__`, and write `loss`. Everything else is optional.

    Every worker builds its own copy from the same seed. The trainer then moves each `nn.Module` attribute,
    and later each batch, to `device`.
    """

    model: nn.Module
    train_data: Any
    """A map-style dataset, a `Source`, or a dict of either by name."""
    val_data: Any = None
    """The same forms. Scores of a named set are reported as `<name>/<score>`."""
    device: torch.device = torch.device("cpu")

    def loss(self, batch: Any, source: str) -> Tensor | Mapping[str, Any]:
        """The mean loss of a micro-batch, or `{"loss": mean, **terms to log}`."""
        raise NotImplementedError

    def count(self, batch: Any, source: str) -> float | Tensor:
        """What the mean is over (tokens, say). Default: the samples in the batch.

        It sees the batch before the move to the device, so that reading the number never waits for a GPU.
        A micro-batch that counts 0 is skipped.
        """
        return next((len(leaf) for leaf in _tensors_in(batch) if leaf.ndim), None) or len(batch)

    def evaluate(self, batch: Any, source: str) -> Tensor | Mapping[str, Any]:
        """Scores of a validation batch: each a mean over `count`, or a column with one entry per sample."""
        return self.loss(batch, source)

    def summarize(self, columns: dict[str, Any], source: str) -> Mapping[str, Any]:
        """Scores of a whole validation set. Default: the mean of each numeric column.

        A column holds every sample once, in the dataset's order: a CPU tensor, or a list where its entries
        are text or of unequal shapes. What `evaluate` gave as a mean arrives as the whole set's mean.
        """
        return {name: column.double().mean() for name, column in columns.items() if torch.is_tensor(column)}

    def preview(self, batch: Any, source: str) -> Mapping[str, bytes | str]:
        """Files to look at (PNG bytes, text) by file name, from each validation set's first batch."""
        return {}

    def after_step(self, step: int) -> None:
        """Runs on every worker, with the same seed, after update number `step` (from 1)."""

    def make_optimizer(self) -> torch.optim.Optimizer | None:
        """An optimizer to use instead of `train.optimizer`. The schedule scales its groups' rates."""
        return None

    def state_dict(self) -> Mapping[str, Any]:
        """State outside the model (an EMA, say): any nesting of tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned."""


def _tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(item)
