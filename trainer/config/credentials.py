"""Telling secrets from settings by their looks, so that none is stored or printed."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote, unquote

HIDDEN_VARIABLE = "LAUNCHER_HIDDEN"
"""Names further variables that are secrets, with spaces between them."""
WEBHOOK_VARIABLE = "LAUNCHER_WEBHOOK"
"""How `notify.webhook` reaches the nodes."""

_SHORTEST_SECRET = 4
_SHORTEST_INSIDE_WORDS = 6
"""A shorter secret is masked only where it stands alone, or `test` would garble `latest`."""
_SHORTEST_IN_DOUBT = 8
"""For a name such as `SORT_KEY`, whose value may well be an ordinary word."""
_SETTING = re.compile(r"true|false|none|null|auto|default|(en|dis)abled|required|[\d.]{1,5}", re.IGNORECASE)
_LOGIN = re.compile(r"://(?:[^/\s:@]*:)?([^\s@]+)@")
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
    return bool(named or re.search(r"webhook$|hook_url$", words)) or has_credentials(value)


def secrets_among(variables: Mapping[str, str]) -> dict[str, str]:
    hidden = variables.get(HIDDEN_VARIABLE, "").split()
    return {
        name: value for name, value in variables.items() if name in hidden or is_secret_variable(name, value)
    }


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
    """Hides the secrets that are in the environment now, also in a text that holds only a line of one."""
    forms = {
        form
        for name, value in secrets_among(os.environ).items()
        for part in _telling_parts(name, value.strip())
        for form in _printed_forms(part)
    }
    longest_first = sorted(forms, key=lambda form: (-len(form), form))

    def masked(text: str) -> str:
        for form in longest_first:
            if len(form) >= _SHORTEST_INSIDE_WORDS:
                text = text.replace(form, "***")
            elif form in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", text)
        return text

    return masked


def _telling_parts(name: str, value: str) -> Iterator[str]:
    # A key inside JSON has its line breaks escaped, and is printed with real ones once it is parsed.
    lines = [line.strip() for line in re.split(r"[\r\n]|\\[rn]", value)]
    logins = _LOGIN.findall(value) if has_credentials(value) else []
    certain = len(lines) > 1 or logins or is_secret_argument(name, value)
    shortest = (
        _SHORTEST_SECRET if certain or re.search(r"(pass|pwd|token)$", name.lower()) else _SHORTEST_IN_DOUBT
    )
    for part in (value, *lines, *logins, *map(unquote, logins)):
        if len(part) >= shortest and not _SETTING.fullmatch(part):
            yield part


def _printed_forms(text: str) -> set[str]:
    """As it is, and inside a repr, JSON or a URL."""
    raw = os.fsencode(text)
    quoted = (repr(text), repr(raw)[1:], json.dumps(text), json.dumps(text, ensure_ascii=False))
    # A repr escapes an apostrophe only if the whole string has both kinds of quote.
    among_quotes = repr(f'"{text}')[2:-1]
    return {text, among_quotes, quote(raw), quote(raw, safe=""), *(form[1:-1] for form in quoted)}
