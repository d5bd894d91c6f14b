"""The parts of a model that are gathered one at a time. The rest is gathered for a whole pass."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from trainer.checkpoint.weights import plain_name
from trainer.errors import ConfigError

Chooses = Callable[[str, nn.Module, nn.Module], bool]
"""Gets a layer's path, the layer and its parent."""


def find_blocks(modules: Mapping[str, nn.Module], patterns: Sequence[str] | None) -> dict[nn.Module, str]:
    """With their names. `modules` are the task's, by attribute."""
    found: dict[nn.Module, str] = {}
    for attribute, module in modules.items():
        for chooses in _usual_choices(module) if patterns is None else [_matching(patterns)]:
            if chosen := list(_outermost(module, chooses)):
                found = {layer: f"{attribute}.{path}" for path, layer in chosen} | found
                break
    for pattern in patterns or ():
        if not any(_matching([pattern])(name.partition(".")[2], one, one) for one, name in found.items()):
            examples = [*find_blocks(modules, None).values()][-2:]
            raise ConfigError(
                f"train.blocks: '{pattern}' matches no layer with weights outside another block."
                + "".join(f" A name looks like {name.partition('.')[2]}." for name in examples[:1])
            )
    sharing = _sharing_weights(modules.values(), found)
    if patterns and sharing:
        raise ConfigError(
            f"train.blocks: self.{found[sharing[0]]} shares weights with a layer outside it, so it cannot be "
            "gathered alone. Leave it out."
        )
    return {layer: name for layer, name in found.items() if layer not in sharing}


def _usual_choices(module: nn.Module) -> list[Chooses]:
    hints = {name for layer in module.modules() for name in getattr(layer, "_no_split_modules", None) or ()}
    return [
        lambda _, layer, parent: type(layer).__name__ in hints or isinstance(parent, nn.ModuleList),
        lambda _, layer, parent: isinstance(parent, nn.Sequential) and not isinstance(layer, nn.Sequential),
    ]


def _matching(patterns: Sequence[str]) -> Chooses:
    return lambda path, layer, _: any(
        fnmatchcase(name, pattern) for name in (path, type(layer).__name__) for pattern in patterns
    )


def _outermost(parent: nn.Module, chooses: Chooses, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, layer in parent.named_children():
        is_container = type(layer).forward is nn.Module.forward
        if not is_container and chooses(path := plain_name(prefix + name), layer, parent):
            yield from [(path, layer)] if any(True for _ in layer.parameters()) else []
        else:
            yield from _outermost(layer, chooses, f"{prefix}{name}.")


def _sharing_weights(modules: Collection[nn.Module], blocks: Collection[nn.Module]) -> list[nn.Module]:
    def outside(layer: nn.Module) -> Iterator[Tensor]:
        if layer not in blocks:
            yield from layer.parameters(recurse=False)
            for child in layer.children():
                yield from outside(child)

    users = collections.Counter[Tensor](one for block in blocks for one in block.parameters())
    users.update({one for module in modules for one in outside(module)})
    return [block for block in blocks if any(users[one] > 1 for one in block.parameters())]
