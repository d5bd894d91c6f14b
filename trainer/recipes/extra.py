"""Wraps imports of the packages that the image recipes need."""

import functools

from trainer.process.extras import extra

recipes_extra = functools.partial(extra, "recipes")
