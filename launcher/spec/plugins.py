"""Schedulers that other packages register, and the sections of a spec that they own."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import create_model

from trainer.config.reading.reader import SCHEDULER_PLUGINS
from trainer.config.section import Section

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints


S = TypeVar("S", bound=Section)


def installed_schedulers() -> "EntryPoints":
    from importlib.metadata import entry_points  # It is slow, and most specs name no plug-in.

    return entry_points(group=SCHEDULER_PLUGINS)


def with_plugin_sections(model: type[S], unknown_keys: set[str]) -> type[S]:
    """Loads only the plug-ins that the spec names, so that a broken one spoils no other spec."""
    named = (
        [plugin for plugin in installed_schedulers() if plugin.name in unknown_keys] if unknown_keys else []
    )
    sections = [(plugin.name, section) for plugin in named if (section := plugin.load().section)]
    return _extended(model, *sections) if sections else model


@functools.cache
def _extended(model: type[S], *sections: tuple[str, type[Section]]) -> type[S]:
    fields: dict[str, Any] = {name: (section, _defaults_of(section)) for name, section in sections}
    return create_model(model.__name__, __base__=model, **fields)


def _defaults_of(section: type[Section]) -> Any:
    """So that a heading with nothing under it is fine, unless the section has a required key."""
    return ... if any(field.is_required() for field in section.model_fields.values()) else section()
