"""The rules for a spec's free-form values: names, locations, arguments and variables."""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from trainer.config.credentials import is_secret_argument
from trainer.config.section import Inside, Keys

_URL = r"(?s)([A-Za-z][A-Za-z0-9+.-]*)://(.*)"
_USE_THE_AWS_CHAIN = (
    "must not hold credentials, because the spec is stored with the run; "
    "use `s3.profile`, or export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_DEEPEST = 40


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name) or name.endswith("."):
        raise ValueError(
            "must be safe as a folder's name: up to 100 ASCII letters, digits, '-', '_' and '.', "
            "starting with a letter or digit and not ending in '.', such as 'my-run-2'"
        )
    return name


def is_url(location: str) -> bool:
    """Whether a checked location is in an object store, which every node reaches, or else a path."""
    return re.match(_URL, location) is not None


def check_location(location: str) -> str:
    if not location.strip() or "\0" in location:
        raise ValueError("must be a path or s3://bucket/prefix; give one, or remove the key")
    url = re.fullmatch(_URL, location)
    if not url:
        if location.lower().startswith("s3:"):
            raise ValueError("is not a whole URL; write s3://bucket/prefix")
        return location
    scheme, rest = url[1].lower(), url[2]
    if re.match(r"[^/]*(@|:.*@)", rest) or "?" in rest:
        raise ValueError(_USE_THE_AWS_CHAIN)
    if scheme != "s3":
        raise ValueError(
            f"{scheme}:// is not supported; write a plain path, or s3://bucket/prefix "
            "(with `s3.endpoint` for a store other than AWS)"
        )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", rest.partition("/")[0]):
        raise ValueError("needs a bucket's name; write s3://bucket/prefix, and put a host in `s3.endpoint`")
    return f"s3://{rest}"


def _check_endpoint(endpoint: str) -> str:
    if "@" in endpoint or "?" in endpoint:
        raise ValueError(_USE_THE_AWS_CHAIN)
    try:
        url = urlsplit(endpoint)
        usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must be an http:// or https:// URL, such as http://localhost:9000")
    return endpoint


def _check_webhook(webhook: str) -> str:
    if not re.fullmatch(r"https?://[!-~]+", webhook := webhook.strip()) and webhook:
        raise ValueError("must be an http:// or https:// URL; write ${env:NAME} to take it from a variable")
    return webhook


def _check_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments reach the workers as JSON, so they take that form here and mean the same on a resume."""
    causes: dict[Keys, str] = {}

    def as_json(value: Any, keys: Keys, name: str) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if len(keys) > _DEEPEST:
            raise ValueError("is nested too deeply; let the task read such data from a file")
        if isinstance(value, Mapping):
            return {str(key): as_json(item, (*keys, str(key)), str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [as_json(item, (*keys, index), name) for index, item in enumerate(value)]
        if is_secret_argument(name, value):
            causes[keys] = (
                "looks like a secret, and `args` are stored with the run; pass it as an environment "
                "variable (such as HF_TOKEN under `env`) and read os.environ in the task"
            )
        elif isinstance(value, float) and not math.isfinite(value):
            causes[keys] = "must be a finite number; pass the text 'inf' and call float() on it in the task"
        elif not isinstance(value, str | int | float | None):
            causes[keys] = f"a {type(value).__name__} cannot be stored; pass text, numbers, lists and dicts"
        return value

    checked = {name: as_json(value, (name,), name) for name, value in arguments.items()}
    if causes:
        raise Inside(causes)
    return checked


def _variables_as_text(variables: Any) -> Any:
    if not isinstance(variables, Mapping):
        return variables
    texts = {}
    causes: dict[Keys, str] = {}
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            causes[(str(name),)] = "write `NAME: value`, with only letters, digits and '_' in the name"
        elif not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            causes[(name,)] = "must be text or a number; put the value in quotes"
        else:
            texts[name] = str(value).lower() if isinstance(value, bool) else str(value)
    if causes:
        raise Inside(causes)
    return texts


RunName = Annotated[str, AfterValidator(_check_name)]
Location = Annotated[str, AfterValidator(check_location)]
"""A path or an `s3://` URL."""
Endpoint = Annotated[str, AfterValidator(_check_endpoint)]
Webhook = Annotated[str, AfterValidator(_check_webhook)]
Arguments = Annotated[dict[str, Any], AfterValidator(_check_arguments)]
Variables = Annotated[dict[str, str], BeforeValidator(_variables_as_text)]
