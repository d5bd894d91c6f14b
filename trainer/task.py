"""What a user writes: a model, its data and a loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

DEFAULT_SOURCE = "default"
"""The name that `loss` and the other methods get when the data is not a dict of named sources."""


@dataclass(frozen=True)
class Source:
    """A map-style dataset, such as `Shards` or `Tokens`, and how to batch it."""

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
    sample_weights: Any = None
    """A number for each sample. An epoch then draws its samples in proportion, with replacement."""
    reseed: Callable[[int], object] | None = None
    """Gets a 32-bit seed before each batch is read, for a generator that the trainer cannot find."""
    joint: bool | None = None
    """Whether its steps use `encode` with `joint_loss`. Default: if the task has no `loss`."""
    tokens_per_sample: int | None = None
    """Lets the spec give lengths in tokens. Default: the `length` of a `Tokens`."""


@dataclass(frozen=True)
class Context:
    """Where the run is."""

    step: int
    """The update under way, from 1. In a validation it is the last one done."""
    total_steps: int
    epoch: int
    """That step's, from 0."""
    phase: str | None = None
    """The key of the optimizer whose turn it is, if `make_optimizer` returned a dict."""


class Task:
    """Set `model` and `train_data` in `__init__`, and write `loss`. Everything else is optional.

    Every worker builds its own copy from the same seed. The trainer then moves each `nn.Module` attribute,
    and later each batch, to `device`. Each attribute with `state_dict` and `load_state_dict` is saved.
    """

    model: nn.Module
    train_data: Any
    """A map-style dataset, a `Source`, or a dict of either by name."""
    val_data: Any = None
    """The same forms. Scores of a named set are reported as `<name>/<score>`."""
    device: torch.device = torch.device("cpu")
    context: Context
    """Set by the trainer before it calls any method."""

    def loss(self, batch: Any, source: str) -> Tensor | Mapping[str, Any]:
        """The mean loss of a micro-batch, or `{"loss": mean, **terms to log}`."""
        if not hasattr(self, "joint_loss"):
            raise NotImplementedError
        return self.joint_loss(dict(self.encode(batch, source)), source)

    if TYPE_CHECKING:  # Not defined, so that they hide no layer or mixin's method of the same name.

        def encode(self, batch: Any, source: str) -> Mapping[str, Any]:
            """With `joint_loss`, in place of `loss`: tensors or lists with one entry per sample."""

        def joint_loss(self, encoded: dict[str, Any], source: str) -> Tensor | Mapping[str, Any]:
            """The loss of a whole step, from what `encode` gave for all its samples in order."""

        def predict(self, batch: Any, source: str) -> Tensor | Mapping[str, Any]:
            """Columns for `launcher predict`, with one entry per sample. Default: those of `evaluate`."""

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

    def before_step(self, step: int) -> None:
        """Runs on every worker, perhaps twice for one step. It may freeze and unfreeze parameters."""

    def after_step(self, step: int) -> None:
        """Runs on every worker, with the same seed, after update number `step` (from 1)."""

    def after_validation(self, scores: dict[str, float]) -> None:
        """Runs on every worker, with the same scores. Step a plateau schedule here."""

    def make_optimizer(self) -> Optimizer | Sequence[Optimizer] | Mapping[str, Any] | None:
        """What to use instead of `train.optimizer`. `train.schedule` scales the groups' rates.

        The optimizers of a list all step on the one loss. A dict names phases, which a step runs in order.
        """
        return None

    def make_scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """Called for each optimizer. The trainer steps what it returns after each update."""
        return None

    def state_dict(self) -> Mapping[str, Any]:
        """State with no `state_dict` of its own: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned."""


def _tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(item)
