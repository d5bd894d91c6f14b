"""Checks a recipe's arguments, and builds the models and losses that users name by import path."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from pydantic import ValidationError, validate_call
from torch import Tensor, nn

from trainer.errors import ConfigError
from trainer.process.loading import import_object

P = ParamSpec("P")
Loss = Callable[..., Tensor | Mapping[str, Tensor]]
_UNION_MEMBER = re.compile(r"\[|^(constrained-)?(str|int|float)$")
"""How pydantic names a type within the path to a value."""


def checked(init: Callable[P, None]) -> Callable[P, None]:
    """Holds the arguments of a recipe's `__init__` to their annotations."""
    validated = validate_call(init)

    @functools.wraps(init)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            validated(*args, **kwargs)
        except ValidationError as error:
            if error.title not in (init.__name__, init.__qualname__):
                raise  # It comes from the user's own model, which also uses pydantic.
            raise ConfigError(_explain(error)) from None

    return wrapper


def _explain(error: ValidationError) -> str:
    """One problem per argument. Of the forms that it may take, the one that fitted furthest is meant."""
    problems: dict[str, list[tuple[int, str]]] = {}
    for found in error.errors():
        keys = [str(key) for key in found["loc"] if not _UNION_MEMBER.search(str(key))]
        problems.setdefault(keys[0], []).append((len(keys), f"args.{'.'.join(keys)}: {found['msg']}"))
    return "\n".join(max(forms, key=lambda form: form[0])[1] for forms in problems.values())


def own_model(path: str, arguments: Mapping[str, Any] | None, **facts: Any) -> nn.Module:
    """Calls `path` with `arguments`, and with those `facts` (the class count, say) that it names."""
    factory = import_object(path)
    wanted = inspect.signature(factory).parameters
    known = {name: value for name, value in facts.items() if name in wanted}
    model = _bind(factory, {**known, **(arguments or {})}, "model_args", complete=True)()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"args.model: {path} must give a torch.nn.Module, but gave {type(model).__name__}")
    return model


def choose_loss(name: str, arguments: Mapping[str, Any] | None, built_in: Mapping[str, Loss]) -> Loss:
    """A built-in loss, or a function or class by import path, which gets `arguments` by name."""
    if name not in built_in and ":" not in name:
        raise ConfigError(
            f"args.loss: {name!r} is not {', '.join(built_in)} or a path such as losses.py:Mine"
        )
    target = built_in.get(name) or import_object(name)
    is_class = inspect.isclass(target)
    bound = _bind(target, arguments or {}, "loss_args", complete=is_class)
    loss: Loss = bound() if is_class else bound
    return loss


def as_terms(loss: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A loss in the trainer's form. Terms that come without a `loss` are summed into one."""
    if isinstance(loss, Tensor):
        return {"loss": loss}
    if "loss" in loss:
        return dict(loss)
    return {"loss": functools.reduce(Tensor.add, loss.values()), **loss}


def expect_shape(output: Any, shape: Sequence[int]) -> Tensor:
    """A model's output, which a loss would otherwise broadcast without a word."""
    if not isinstance(output, Tensor) or output.shape != tuple(shape):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ConfigError(
            f"args.model must return a tensor of the shape {tuple(shape)}, but returned {found}"
        )
    return output


def _bind(target: Any, arguments: Mapping[str, Any], key: str, *, complete: bool) -> Callable[..., Any]:
    signature = inspect.signature(target)
    try:
        (signature.bind if complete else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise ConfigError(f"args.{key} do not fit {getattr(target, '__name__', target)}: {error}") from None
    return functools.partial(target, **arguments) if arguments else target
