"""Wraps imports of the packages that the image recipes need."""

import functools

from trainer.errors import extra

recipes_extra = functools.partial(extra, "recipes")
