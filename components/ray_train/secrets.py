"""Secrets on their way through a Ray runtime environment, which would expand any `$` in them."""

import base64
import json
import os
from collections.abc import Mapping

VARIABLE = "LAUNCHER_SECRETS"


def packed(secrets: Mapping[str, str]) -> dict[str, str]:
    return {VARIABLE: base64.b64encode(json.dumps(secrets).encode()).decode()} if secrets else {}


def unpack_into_environment() -> None:
    if text := os.environ.get(VARIABLE):
        os.environ.update(json.loads(base64.b64decode(text)))
