"""Telling secrets from settings by their looks, so that none is stored or printed."""

import os
import re
from collections.abc import Callable

_SHORTEST_SECRET = 8
"""Masking shorter values, such as `true`, would garble ordinary text."""
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:(?!\d+/)(?:(?!://)[^\s@])+@|https?://[^/\s:@]{20,}@")
_SECRET_WORD = re.compile(r"(secrets?|password|passwd|passphrase|apikey)(_|$)")
_KEY = re.compile(r"(^|_)(api|access|private|account|license)_key(_id)?$")
_POINTS_ELSEWHERE = re.compile(r"_(file|path|dir|env|var|name|len|length)$")
_VOCABULARY_TOKEN = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask)_token$")
_ACCESS_TOKEN = re.compile(
    r"^token$|(^|_)(hf|hub|huggingface|api|auth|oauth|access|bearer|refresh|session|security"
    r"|git|github|gh|gitlab|wandb|mlflow|neptune|kaggle|slack|vault)_token$"
)


def has_credentials(text: str) -> bool:
    """Whether the text holds a URL with a password, or with a token in the user's place."""
    return _PASSWORD_IN_URL.search(text) is not None


def is_secret_variable(name: str, value: str = "") -> bool:
    """Errs towards yes: a variable taken for a secret still reaches the workers."""
    words = _words(name)
    if words.endswith("token"):
        return not _VOCABULARY_TOKEN.search(words) or has_credentials(value)
    named = _SECRET_WORD.search(words) or re.search(r"(^|_)(key|key_id|pass|auth)$|_pwd$|secret", words)
    return bool(named) or has_credentials(value)


def is_secret_argument(name: str, value: object) -> bool:
    """Errs towards no: such an argument is refused, and models have many innocent tokens and keys."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    if isinstance(value, str) and has_credentials(value):
        return True
    words = _words(name)
    if _POINTS_ELSEWHERE.search(words):
        return False
    if _ACCESS_TOKEN.search(words):
        return isinstance(value, str)
    return bool(_SECRET_WORD.search(words) or _KEY.search(words))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def secret_masker() -> Callable[[str], str]:
    """Hides the secrets that are in the environment now."""
    found = (value for name, value in os.environ.items() if is_secret_variable(name, value))
    secrets = [value for value in found if len(value) >= _SHORTEST_SECRET]

    def masked(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return text

    return masked
